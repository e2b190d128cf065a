# A convolution as a matrix product. Its rows are pointers to pixels, so nothing is copied or padded.

cdef enum:
    PACKING_IN_ROWS = 24  # packing weights costs about as much as multiplying this many rows by them


cdef struct Direct:
    Pictures x, y
    Window window
    Weights weights
    const real* bias
    Py_ssize_t depth, width  # the channels and the columns of a block of weights
    int row_parts, column_parts
    Rooms rooms


cdef void multiply_rows(
    const Direct* d, Span rows, Span columns, Span channels, const real* panels, Rows* inputs
) noexcept nogil:
    """Multiply some pixels by one packed block of the weights, and set or add to their outputs."""
    cdef Py_ssize_t r, tap, column, terms = d.window.count * channels.count
    cdef Py_ssize_t tile_span = HEIGHT * d.window.stride_right * d.x.pixel_step
    cdef Place place = place_at(rows.first, d.y.height, d.y.width)
    cdef Rows outputs, biases
    cdef Tile tile
    tile.a, tile.runs, tile.length, tile.a_step = inputs, d.window.count, channels.count, 1
    tile.addends = &biases if channels.first == 0 else &tile.c
    tile.addend_count = channels.first > 0 or d.bias != NULL
    tile.ahead, tile.ahead_step = <char*>panels, 0
    if 0 < tile_span <= HEIGHT * terms:  # most of what lies ahead will be used
        tile.ahead_step = divide_up(tile_span * sizeof(real), terms * divide_up(columns.count, PANEL))
    while rows.count > 0:
        tile.rows = rows_of_next_tile(rows.count)
        for r in range(HEIGHT):
            outputs.at[r] = pixel_at(&d.y, place) + columns.first
            for tap in range(d.window.count):
                inputs[tap].at[r] = pixel_or(&d.x, under_tap(&d.window, tap, place), d.rooms.zeros)
                inputs[tap].at[r] += channels.first
            if r < tile.rows - 1:
                move_on(&place, d.y.height, d.y.width)
        if tile.ahead_step:
            tile.ahead = <char*>(inputs[d.window.count - 1].at[0] + 2 * tile_span)
        for column from 0 <= column < columns.count by PANEL:
            tile.columns = min(columns.count - column, <Py_ssize_t>PANEL)
            tile.b, tile.b_pitch = panels + column * terms, round_up(tile.columns, LANES)
            for r in range(HEIGHT):
                tile.c.at[r] = outputs.at[r] + column
            if d.bias != NULL:
                set_rows(&biases, d.bias + columns.first + column, 0)
            prefetch_results(&tile, HEIGHT * d.y.pixel_step)
            multiply_tile(&tile)
        move_on(&place, d.y.height, d.y.width)
        rows.count -= tile.rows


cdef void pack_block(const Direct* d, Span columns, Span channels, real* panels) noexcept nogil:
    cdef Py_ssize_t tap, column, stop = columns.first + columns.count
    cdef Span panel
    for column from columns.first <= column < stop by PANEL:
        panel = span_from(column, PANEL, stop)
        for tap in range(d.window.count):
            pack_tap(&d.weights, d.window.taps[tap].index, panel, channels, panels)
            panels += channels.count * round_up(panel.count, LANES)


cdef void convolve_parts(void* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const Direct* d = <Direct*>job
    cdef real* panels = room_of_thread(d.rooms)
    cdef Rows* inputs = <Rows*>(panels + d.window.count * d.depth * d.width)
    cdef Py_ssize_t part, width, end
    cdef Span rows, share, columns, channels
    for part in range(start, stop):
        rows = share_of(count_pixels(&d.y), 2, part // d.column_parts, d.row_parts)
        share = share_of(d.y.channels, PANEL, part % d.column_parts, d.column_parts)
        if rows.count <= 0 or share.count <= 0:
            continue
        width, end = even_part(share.count, d.width, PANEL), share.first + share.count
        columns = span_from(share.first, width, end)
        while columns.count > 0:
            channels = span_from(0, d.depth, d.x.channels)
            while channels.count > 0:
                pack_block(d, columns, channels, panels)
                multiply_rows(d, rows, columns, channels, panels, inputs)
                channels = span_from(channels.first + d.depth, d.depth, d.x.channels)
            columns = span_from(columns.first + width, width, end)


def convolve(
    cnp.ndarray x not None, cnp.ndarray weights not None, cnp.ndarray bias, cnp.ndarray y not None,
    cnp.ndarray taps not None, stride, blocking, int threads,
):
    cdef Direct d
    d.x, d.y, d.window = pictures_of(x), pictures_of(y), window_of(taps, stride)
    d.weights, d.bias = weights_of(weights), <real*>address(bias)
    cdef Py_ssize_t rows = count_pixels(&d.y), runs = max(d.window.count, 1)
    cdef Py_ssize_t most_terms = blocking.terms, packed_bytes = blocking.packed_bytes
    d.depth = min(even_part(d.x.channels, max(most_terms // runs, 1), 16), d.x.channels)
    d.width = max(packed_bytes // (runs * d.depth * PANEL * <Py_ssize_t>sizeof(real)), 1) * PANEL
    threads = useful_threads(threads, (rows + PACKING_IN_ROWS) * runs * d.x.channels * d.y.channels // 32)
    d.column_parts = parts_of_columns(threads, rows, d.y.channels, PACKING_IN_ROWS, 8)
    d.row_parts = threads // d.column_parts
    d.rooms = reserve_rooms(threads, runs * (d.depth * d.width + sizeof(Rows) // sizeof(real)), d.x.channels)
    with nogil:
        share_out(convolve_parts, &d, threads, threads)
