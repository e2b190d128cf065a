# 3×3 convolutions by Winograd's method. A turn transforms some squares of inputs, multiplies each point by
# that point of the weights, and transforms the products to outputs.
#
# The weights' points take up to four times the weights' memory. So unless many turns will use them, each turn
# makes them anew, a block at a time, and they never leave the cache.

cdef enum:
    SLICE = 16  # channels of the weights that are packed and transformed at a time
    FEW_WEIGHTS = 32 * 64  # at a point. So few do not push a turn's inputs out of the L2 cache
    # What a transform costs, in the rows or the columns that could be multiplied meanwhile.
    WEIGHTS_IN_SQUARES = 8
    INPUTS_IN_COLUMNS = 5


cdef struct Winograd:
    Pictures x, y
    Grid grid
    Weights weights
    bint flipped  # the taps are in reverse order, as for the input's gradient
    const real* bias
    Py_ssize_t turn, depth, width  # the squares, channels and columns that are multiplied at a time
    Py_ssize_t point_pitch, weights_pitch  # from one point to the next
    bint keeps_weights  # all their points are made first, in the rooms' shared part
    int row_parts, column_parts
    Rooms rooms


cdef struct Tables:
    real* taps  # (9, SLICE, PANEL)
    real* weights  # (points, panels, depth, PANEL)
    real* products  # (points, turn, width)
    real* inputs  # (blocks of channels, points, turn, depth)
    Py_ssize_t size


cdef Tables lay_out_tables(const Winograd* w, real* room) noexcept nogil:
    cdef Tables t
    cdef Py_ssize_t blocks = divide_up(w.x.channels, w.depth), points = w.grid.points
    t.taps = room
    t.weights = t.taps + 9 * SLICE * PANEL
    t.products = t.weights + (0 if w.keeps_weights else points * w.weights_pitch)
    # If they are needed only once, each point's products replace the inputs of the point before, whose
    # lines are still in the cache.
    t.inputs = t.products + (1 if blocks == 1 and w.width == w.y.channels else points) * w.point_pitch
    t.size = t.inputs - room + blocks * points * w.point_pitch + HEIGHT * w.depth
    return t


cdef inline real* kept_weights(const Winograd* w, Py_ssize_t column, Py_ssize_t channel) noexcept nogil:
    cdef Py_ssize_t block = column // w.width * divide_up(w.x.channels, w.depth) + channel // w.depth
    return w.rooms.shared + block * w.grid.points * w.weights_pitch


cdef void transform_slice(
    const Winograd* w, Span columns, Py_ssize_t channel, real* taps, real* target
) noexcept nogil:
    """Transform SLICE channels of one panel. `target` is their place at the first point."""
    cdef Py_ssize_t i, size = SLICE * columns.count
    cdef const Weights* weights = &w.weights
    cdef Square packed, points
    if weights.column_step == 1 or weights.channel_step == 1:
        for i in range(9):
            pack_tap(weights, i, columns, Span(channel, SLICE), taps + i * size)
    else:  # the taps are adjacent
        pack_adjacent_taps(weights, columns, Span(channel, SLICE), taps)
    packed = evenly_spaced(taps + 8 * size, -size, 3) if w.flipped else evenly_spaced(taps, size, 3)
    points = evenly_spaced(target, w.weights_pitch, w.grid.side + 2)
    transform(OF_WEIGHTS, w.grid.side, packed, points, size, unfused())


cdef void transform_weights(
    const Winograd* w, Span columns, Span channels, real* taps, real* target
) noexcept nogil:
    cdef Py_ssize_t column, channel, stop = columns.first + columns.count
    cdef Span panel
    for column from columns.first <= column < stop by PANEL:
        panel = span_from(column, PANEL, stop)
        for channel from channels.first <= channel < channels.first + channels.count by SLICE:
            transform_slice(w, panel, channel, taps, target)
            target += SLICE * panel.count


cdef void transform_all_weights(void* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const Winograd* w = <Winograd*>job
    cdef real* taps = lay_out_tables(w, room_of_thread(w.rooms)).taps
    cdef Py_ssize_t item, channel, slices = w.x.channels // SLICE
    cdef Span panel, block
    cdef real* target
    for item in range(start, stop):
        panel, channel = span_from(item // slices * PANEL, PANEL, w.y.channels), item % slices * SLICE
        block = span_from(channel // w.depth * w.depth, w.depth, w.x.channels)
        target = kept_weights(w, panel.first, channel) + panel.first % w.width * block.count
        transform_slice(w, panel, channel, taps, target + (channel - block.first) * panel.count)


cdef void transform_inputs(
    const Winograd* w, const Tables* t, Span squares, const Order* order
) noexcept nogil:
    cdef Points points = Points(t.inputs, w.point_pitch, w.depth, order)
    cdef Py_ssize_t channel
    cdef Span channels
    for channel from 0 <= channel < w.x.channels by w.depth:
        channels = span_from(channel, w.depth, w.x.channels)
        transform_squares(OF_INPUTS, &w.x, &w.grid, squares, channels, points)
        points.values += w.grid.points * w.point_pitch


cdef struct Product:
    # One block of a turn, and what is fetched while it is multiplied.
    Span squares, columns, channels
    Order order
    const real* inputs
    const real* weights
    Lookahead x, y
    Py_ssize_t inputs_at_a_time, weights_with_a_term  # values of the next point, and bytes


cdef void pace_fetches(const Winograd* w, Product* p) noexcept nogil:
    """Spread the fetching of the next point's inputs and weights over this point's tiles."""
    cdef Py_ssize_t row_tiles = count_row_tiles(p.squares.count, p.columns.count)
    cdef Py_ssize_t tiles = row_tiles * divide_up(p.columns.count, PANEL)
    cdef Py_ssize_t bytes_of_term = min(p.columns.count, <Py_ssize_t>PANEL) * sizeof(real)
    p.weights_with_a_term = min(divide_up(bytes_of_term, row_tiles), 64)
    p.inputs_at_a_time = round_up(divide_up(p.squares.count * w.depth, tiles), LINE)
    if w.x.channels * w.y.channels <= FEW_WEIGHTS:
        p.inputs_at_a_time = 0


cdef void multiply_point(const Winograd* w, const Tables* t, Product* p, int point) noexcept nogil:
    cdef Py_ssize_t row, column
    cdef int side = w.grid.side + 2
    cdef Span rows = rows_that_need(&p.order, point // side == side - 1, point % side == side - 1)
    cdef const real* inputs = p.inputs + point * w.point_pitch
    cdef const real* weights = p.weights + point * w.weights_pitch
    cdef Stream next_inputs = Stream(inputs + w.point_pitch, p.inputs_at_a_time)
    # The point (1, 1) goes into every output once, so it carries the bias.
    cdef bint has_bias = p.channels.first == 0 and w.bias != NULL and point == w.grid.side + 3
    cdef Rows a, biases
    cdef Tile tile
    tile.a, tile.runs, tile.length, tile.a_step = &a, 1, p.channels.count, 1
    tile.addends, tile.addend_count = &biases if has_bias else &tile.c, has_bias or p.channels.first > 0
    for column from 0 <= column < p.columns.count by PANEL:
        tile.columns = tile.b_pitch = min(p.columns.count - column, <Py_ssize_t>PANEL)
        tile.b = weights + column * p.channels.count
        tile.ahead = <char*>(tile.b + tile.columns * tile.length)
        tile.ahead_step = p.weights_with_a_term
        if has_bias:
            set_rows(&biases, w.bias + p.columns.first + column, 0)
        row = rows.first
        while row < rows.first + rows.count:
            shape_next_tile(&tile, rows.first + rows.count - row, w.depth, w.width)
            set_rows(&a, inputs + row * w.depth, w.depth)
            set_rows(&tile.c, t.products + point * w.point_pitch + row * w.width + column, w.width)
            fetch_some(&next_inputs)
            fetch_lines(&p.x)
            fetch_lines(&p.y)
            multiply_tile(&tile)
            row += tile.bands * tile.rows


cdef void take_turn(const Winograd* w, const Tables* t, Span squares, Span columns) noexcept nogil:
    cdef Py_ssize_t point, tiles = w.grid.points * count_row_tiles(squares.count, w.width)
    cdef Span next_squares = Span(squares.first + squares.count, squares.count if w.keeps_weights else 0)
    cdef Cuts cuts = Cuts(columns, w.x.channels, w.width, w.depth)
    cdef Block following, block = first_block(cuts)
    cdef Product p
    cdef Points products = Points(t.products, w.point_pitch, w.width, &p.order)
    tiles *= divide_up(w.width, PANEL) * divide_up(w.x.channels, w.depth)
    sort_squares(&w.y, &w.grid, squares, &p.order)
    transform_inputs(w, t, squares, &p.order)
    p.x = look_ahead(&w.x, &w.grid, next_squares, Span(0, w.x.channels), tiles)
    while block.columns.count > 0:
        following = block_after(block, cuts)
        p.squares, p.columns, p.channels = squares, block.columns, block.channels
        p.inputs = t.inputs + block.channels.first // w.depth * w.grid.points * w.point_pitch
        pace_fetches(w, &p)
        if block.channels.first == 0:
            p.y = look_ahead(&w.y, &w.grid, squares, block.columns, tiles)
        if w.keeps_weights:
            p.weights = kept_weights(w, block.columns.first, block.channels.first)
        else:
            transform_weights(w, block.columns, block.channels, t.taps, t.weights)
            p.weights = t.weights
        for point in range(w.grid.points):
            if not w.keeps_weights:
                fetch_weights(&w.weights, following, point, w.grid.points)
            multiply_point(w, t, &p, point)
        if following.channels.first == 0:
            transform_squares(TO_OUTPUTS, &w.y, &w.grid, squares, block.columns, products)
        block = following


cdef void convolve_squares(void* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const Winograd* w = <Winograd*>job
    cdef Tables tables = lay_out_tables(w, room_of_thread(w.rooms))
    cdef Py_ssize_t part, first, turn
    cdef Span squares, columns
    for part in range(start, stop):
        squares = share_of(w.grid.count, 2, part // w.column_parts, w.row_parts)
        columns = share_of(w.y.channels, PANEL, part % w.column_parts, w.column_parts)
        if squares.count > 0 and columns.count > 0:
            turn = even_part(squares.count, w.turn, 2)
            for first from squares.first <= first < squares.first + squares.count by turn:
                take_turn(w, &tables, span_from(first, turn, squares.first + squares.count), columns)


def winograd(
    cnp.ndarray x not None, cnp.ndarray weights not None, bint flipped, cnp.ndarray bias,
    cnp.ndarray y not None,
    padding, blocking, int threads, cnp.ndarray coefficients=None, bint adds=False,
):
    cdef Winograd w
    w.x, w.y, w.weights = pictures_of(x), pictures_of(y), weights_of(weights)
    w.x.coefficients, w.y.adds = <real*>address(coefficients), adds
    w.grid, w.flipped, w.bias = grid_over(&w.y, blocking.side, padding), flipped, <real*>address(bias)
    w.turn = round_up(min(blocking.turn, w.grid.count, MOST_SORTED), 2)
    w.depth = even_part(w.x.channels, blocking.depth, SLICE)
    w.width = min(even_part(w.y.channels, blocking.width, PANEL), w.y.channels)
    w.point_pitch, w.weights_pitch = odd_lines(w.turn * max(w.depth, w.width)), odd_lines(w.depth * w.width)
    cdef Py_ssize_t blocks = divide_up(w.x.channels, w.depth) * divide_up(w.y.channels, w.width)
    cdef Py_ssize_t all_points = blocks * w.grid.points * w.weights_pitch
    threads = useful_threads(threads, (w.grid.count + WEIGHTS_IN_SQUARES) * all_points // 32)
    w.keeps_weights = w.grid.count > blocking.few_turns * w.turn
    w.keeps_weights &= all_points * sizeof(real) <= blocking.kept_bytes
    w.column_parts = 1
    if not w.keeps_weights:
        w.column_parts = parts_of_columns(
            threads, w.grid.count, w.y.channels, WEIGHTS_IN_SQUARES, INPUTS_IN_COLUMNS
        )
    w.row_parts = threads // w.column_parts
    w.rooms = reserve_rooms(threads, lay_out_tables(&w, NULL).size, 0, all_points * w.keeps_weights)
    with nogil:
        if w.keeps_weights:
            share_out(
                transform_all_weights, &w, divide_up(w.y.channels, PANEL) * w.x.channels // SLICE, threads
            )
        share_out(convolve_squares, &w, threads, threads)
