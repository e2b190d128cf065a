# The gradient of 3×3 weights by Winograd's method. At each point it is a matrix of (outputs, inputs) whose
# terms are squares. Each step's points are transformed back at once, so only nine taps are kept and added.

cdef enum:
    SLAB = 16  # outputs at a time


cdef struct WinogradGradient:
    Pictures x, dy
    Grid grid
    Schedule schedule
    Blocks blocks
    real* roots
    bint taps_last  # a root is (outputs, inputs, 9), and otherwise (outputs, 9, inputs)
    Py_ssize_t width  # of a block, at most
    Py_ssize_t x_pitch, dy_pitch, product_pitch  # from one point to the next
    Rooms rooms


cdef struct GradientTables:
    real* x  # (points, chunk, width)
    real* dy  # (points, chunk, SLAB)
    real* products  # (points, SLAB, width)
    real* taps  # (9, width)
    real* passing  # (levels, SLAB, 9, width)
    real* waiting  # (levels, height, 9, width)
    Py_ssize_t size


cdef GradientTables lay_out_gradient_tables(const WinogradGradient* g, real* room) noexcept nogil:
    cdef GradientTables t
    t.x = room
    t.dy = t.x + g.grid.points * g.x_pitch
    t.products = t.dy + g.grid.points * g.dy_pitch
    t.taps = t.products + g.grid.points * g.product_pitch
    t.passing = t.taps + 9 * g.width
    t.waiting = t.passing + g.schedule.levels * SLAB * 9 * g.width
    t.size = t.waiting - room + g.schedule.levels * g.blocks.height * 9 * g.width
    return t


cdef void multiply_squares(
    const WinogradGradient* g, const GradientTables* t, Span squares, Py_ssize_t columns, Lookahead* ahead
) noexcept nogil:
    """Set a slab's products at every point. `squares` are numbered within their chunk."""
    cdef Py_ssize_t point, row, column
    cdef Rows a
    cdef Tile tile
    tile.a, tile.runs, tile.length, tile.a_step = &a, 1, squares.count, SLAB
    tile.addends, tile.addend_count = NULL, 0
    tile.b_pitch, tile.ahead, tile.ahead_step = columns, <char*>t.taps, 0
    for point in range(g.grid.points):
        for column from 0 <= column < columns by PANEL:
            tile.columns, row = min(columns - column, <Py_ssize_t>PANEL), 0
            tile.b = t.x + point * g.x_pitch + squares.first * columns + column
            while row < SLAB:
                shape_next_tile(&tile, SLAB - row, 1, columns)
                set_rows(&a, t.dy + point * g.dy_pitch + squares.first * SLAB + row, 1)
                set_rows(&tile.c, t.products + point * g.product_pitch + row * columns + column, columns)
                fetch_lines(&ahead[0])
                fetch_lines(&ahead[1])
                multiply_tile(&tile)
                row += tile.bands * tile.rows


cdef void deliver_slab(
    const WinogradGradient* g, const GradientTables* t, const Step* step, const Slots* slots,
    Py_ssize_t columns,
) noexcept nogil:
    """Transform a step's products to taps, add its addends, and put the sums in its slot."""
    cdef Matrix addend, target = slot_at(&g.schedule, slots, step.target)
    cdef Py_ssize_t row, index, at
    cdef Square points, taps = evenly_spaced(t.taps, columns, 3)
    cdef real* there
    for row in range(SLAB):
        there = target.values + row * target.pitch
        points = evenly_spaced(t.products + row * columns, g.product_pitch, g.grid.side + 2)
        transform(TO_WEIGHTS, g.grid.side, points, taps, columns, unfused())
        for index in range(step.addend_count):
            addend = slot_at(&g.schedule, slots, step.addends[index])
            for at from 0 <= at < 9 * columns by LANES:
                prefetch(addend.values + (row + 1) * addend.pitch + at, 0)
                add_to(t.taps + at, load_real(addend.values + row * addend.pitch + at, LANES), LANES)
        if not is_root(&g.schedule, step.target):
            copy_values(there, t.taps, 9 * columns)
        elif g.taps_last:
            for at from 0 <= at < 9 * columns by LINE:
                prefetch_far(there + 2 * target.pitch + at)
            transpose_block(t.taps, columns, there, 9, 9, columns)
        else:
            for index in range(9):
                for at from 0 <= at < columns by LINE:
                    prefetch_far(there + 2 * target.pitch + index * g.x.channels + at)
                copy_values(there + index * g.x.channels, t.taps + index * columns, columns)


cdef void add_chunk(
    const WinogradGradient* g, const GradientTables* t, const Item* item, Py_ssize_t first
) noexcept nogil:
    """Take the steps of the chunk that starts at step `first`, a slab at a time."""
    cdef Span squares = rows_of_chunk(&g.schedule, first)
    cdef Span following = Span(squares.first + squares.count, squares.count)
    cdef Py_ssize_t index, row, output, stop = step_at(&g.schedule, first).chunk_stop
    cdef Py_ssize_t pitch = 9 * g.width, root_pitch = 9 * g.x.channels
    cdef Py_ssize_t tiles = (stop - first) * g.grid.points * count_row_tiles(SLAB, item.columns.count)
    cdef real* roots = g.roots + item.columns.first * (9 if g.taps_last else 1)
    cdef Points of_x = Points(t.x, g.x_pitch, item.columns.count, NULL)
    cdef Points of_dy = Points(t.dy, g.dy_pitch, SLAB, NULL)
    cdef const Step* step
    cdef Lookahead ahead[2]
    cdef Slots slots
    slots.passing, slots.passing_step = Matrix(t.passing, pitch), SLAB * pitch
    slots.waiting_step, slots.root_step = g.blocks.height * pitch, g.dy.channels * root_pitch
    transform_squares(OF_INPUTS, &g.x, &g.grid, squares, item.columns, of_x)
    ahead[0] = look_ahead(&g.x, &g.grid, following, item.columns, tiles * item.rows.count // SLAB)
    for row from 0 <= row < item.rows.count by SLAB:
        output = item.rows.first + row
        transform_squares(OF_GRADIENTS, &g.dy, &g.grid, squares, Span(output, SLAB), of_dy)
        if row + SLAB < item.rows.count:
            ahead[1] = look_ahead(&g.dy, &g.grid, squares, Span(output + SLAB, SLAB), tiles)
        else:
            ahead[1] = look_ahead(&g.dy, &g.grid, following, Span(item.rows.first, SLAB), tiles)
        slots.waiting = Matrix(t.waiting + row * pitch, pitch)
        slots.roots = Matrix(roots + output * root_pitch, root_pitch)
        for index in range(first, stop):
            step = step_at(&g.schedule, index)
            multiply_squares(
                g, t, Span(step.start - squares.first, step.stop - step.start), item.columns.count, ahead
            )
            deliver_slab(g, t, step, &slots, item.columns.count)


cdef void differentiate_squares(void* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const WinogradGradient* g = <WinogradGradient*>job
    cdef GradientTables tables = lay_out_gradient_tables(g, room_of_thread(g.rooms))
    cdef Py_ssize_t index, step
    cdef Item item
    for index in range(start, stop):
        item = item_at(&g.schedule, g.blocks, index)
        step = item.first_step
        while step < item.last_step:
            add_chunk(g, &tables, &item, step)
            step = step_at(&g.schedule, step).chunk_stop


def winograd_gradient(
    cnp.ndarray x not None, cnp.ndarray dy not None, cnp.ndarray roots not None, bint taps_last, padding,
    schedule, blocking, int threads, cnp.ndarray coefficients=None,
):
    cdef WinogradGradient g
    g.x, g.dy, g.schedule = pictures_of(x), pictures_of(dy), schedule_of(schedule)
    g.x.coefficients = <real*>address(coefficients)
    g.grid, g.roots, g.taps_last = grid_over(&g.dy, blocking.side, padding), <real*>address(roots), taps_last
    threads = useful_threads(threads, (g.grid.count + 8) * g.dy.channels * g.x.channels)
    g.blocks = Blocks(g.dy.channels, g.x.channels, blocking.gradient_height, blocking.gradient_width)
    g.blocks = cut_into_blocks(&g.schedule, g.blocks, threads)
    g.width = min(g.blocks.width, g.x.channels)
    g.x_pitch, g.dy_pitch = odd_lines(g.schedule.chunk * g.width), odd_lines(g.schedule.chunk * SLAB)
    g.product_pitch = odd_lines(SLAB * g.width)
    g.rooms = reserve_rooms(threads, lay_out_gradient_tables(&g, NULL).size, 0)
    with nogil:
        share_out(differentiate_squares, &g, count_items(&g.schedule, g.blocks), threads)
