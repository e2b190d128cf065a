# A convolution as a matrix product. Its rows are pointers to pixels, so nothing is copied or padded.

cdef enum:
    PACKING_IN_ROWS = 24  # packing weights costs about as much as multiplying this many rows by them
    MANY_ROWS = 2048  # beside so many, the wait for the next block of weights is not worth hiding
    MANY_TERMS = 64
    MOST_BAND_STEP = 262144  # each band needs its own pixel of zeros, as far on as its picture is


cdef struct Direct:
    Pictures x, y
    Window window
    Weights weights
    const real* bias
    bint adds  # to y, in place of a bias
    Py_ssize_t bands, x_band, y_band  # a narrow tile takes the same pixels of several pictures
    Py_ssize_t depth, width  # the channels and the columns of a block of weights
    int row_parts, column_parts
    Rooms rooms


cdef inline void find_rows(
    const Direct* d, Place* place, Py_ssize_t count, Py_ssize_t channel, Rows* inputs, Rows* outputs
) noexcept nogil:
    """Point at the next `count` outputs and, for each tap, at their inputs. Further rows repeat the last."""
    cdef Py_ssize_t r, tap, stride = d.window.stride_right
    cdef Place first = place[0]
    cdef real* pixel
    if count == HEIGHT and first.x + HEIGHT <= d.y.width and are_inside(&d.x, &d.window, first, HEIGHT):
        set_rows(outputs, pixel_at(&d.y, first), d.y.pixel_step)
        for tap in range(d.window.count):
            pixel = pixel_at(&d.x, under_tap(&d.window, tap, first))
            set_rows(inputs + tap, pixel + channel, stride * d.x.pixel_step)
        place.x += HEIGHT - 1
    else:
        for r in range(HEIGHT):
            outputs.at[r] = pixel_at(&d.y, place[0])
            for tap in range(d.window.count):
                pixel = pixel_or(&d.x, under_tap(&d.window, tap, place[0]), d.rooms.zeros)
                inputs[tap].at[r] = pixel + channel
            if r < count - 1:
                move_on(place, d.y.height, d.y.width)
    move_on(place, d.y.height, d.y.width)


cdef void multiply_rows(
    const Direct* d, Span rows, Block block, Block following, const real* panels, Rows* inputs
) noexcept nogil:
    """Multiply some pixels by one packed block of the weights, and set or add to their outputs."""
    cdef Py_ssize_t r, column, done = 0, terms = d.window.count * block.channels.count
    cdef Py_ssize_t tile_span = HEIGHT * d.window.stride_right * d.x.pixel_step
    cdef Py_ssize_t across = divide_up(block.columns.count, PANEL)
    cdef Py_ssize_t tiles = across * divide_up(rows.count, HEIGHT)
    cdef bint fetches_weights = rows.count < MANY_ROWS and d.window.count == d.weights.taps
    cdef bint adds = d.adds or block.channels.first > 0
    cdef Place place = place_at(rows.first, d.y.height, d.y.width)
    cdef Rows outputs, biases
    cdef Tile tile
    tile.a, tile.runs, tile.length, tile.a_step = inputs, d.window.count, block.channels.count, 1
    tile.addends, tile.addend_count = &tile.c if adds else &biases, adds or d.bias != NULL
    tile.bands, tile.a_band, tile.c_band, tile.addend_band = d.bands, d.x_band, d.y_band, d.y_band * adds
    tile.ahead, tile.ahead_step = <char*>panels, 0
    if 0 < tile_span <= HEIGHT * terms:  # most of what lies ahead will be used
        tile.ahead_step = divide_up(tile_span * sizeof(real), terms * across)
    while rows.count > 0:
        tile.rows = rows_of_next_tile(rows.count)
        find_rows(d, &place, tile.rows, block.channels.first, inputs, &outputs)
        if rows.count < 3 * HEIGHT:  # a prefetch past the end would walk the page tables with every term
            tile.ahead, tile.ahead_step = <char*>panels, 0
        elif tile.ahead_step:
            tile.ahead = <char*>(inputs[d.window.count - 1].at[0] + 2 * tile_span)
        for column from 0 <= column < block.columns.count by PANEL:
            tile.columns = min(block.columns.count - column, <Py_ssize_t>PANEL)
            tile.b, tile.b_pitch = panels + column * terms, round_up(tile.columns, LANES)
            for r in range(HEIGHT):
                tile.c.at[r] = outputs.at[r] + block.columns.first + column
            if d.bias != NULL:
                set_rows(&biases, d.bias + block.columns.first + column, 0)
            if fetches_weights:
                fetch_weights(&d.weights, following, done, tiles)
            prefetch_results(&tile, HEIGHT * d.y.pixel_step)
            multiply_tile(&tile)
            done += 1
        rows.count -= tile.rows


cdef void pack_block(const Direct* d, Block block, real* panels) noexcept nogil:
    cdef Py_ssize_t tap, column, stop = block.columns.first + block.columns.count
    cdef Span panel
    for column from block.columns.first <= column < stop by PANEL:
        panel = span_from(column, PANEL, stop)
        for tap in range(d.window.count):
            pack_tap(&d.weights, d.window.taps[tap].index, panel, block.channels, panels)
            panels += block.channels.count * round_up(panel.count, LANES)


cdef void convolve_parts(void* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const Direct* d = <Direct*>job
    cdef real* panels = room_of_thread(d.rooms)
    cdef Rows* inputs = <Rows*>(panels + d.window.count * d.depth * d.width)
    cdef Py_ssize_t part
    cdef Span rows, columns
    cdef Block block, following
    cdef Cuts cuts
    for part in range(start, stop):
        rows = share_of(count_pixels(&d.y), 2, part // d.column_parts, d.row_parts)
        columns = share_of(d.y.channels, PANEL, part % d.column_parts, d.column_parts)
        if rows.count <= 0 or columns.count <= 0:
            continue
        cuts = Cuts(columns, d.x.channels, even_part(columns.count, d.width, PANEL), d.depth)
        block = first_block(cuts)
        while block.columns.count > 0:
            following = block_after(block, cuts)
            pack_block(d, block, panels)
            multiply_rows(d, rows, block, following, panels, inputs)
            block = following


cdef Py_ssize_t count_bands(const Direct* d) noexcept:
    if not 0 <= d.x.picture_step <= MOST_BAND_STEP:
        return 1
    # Two vectors keep the multipliers busy, and long sums dwarf the finding of their rows.
    if d.y.channels > LANES and d.window.count * d.x.channels >= MANY_TERMS:
        return 1
    return most_bands(d.y.channels)


cdef int convolve_pictures(
    Direct d, Span pictures, Py_ssize_t bands, Py_ssize_t size, int threads
) except -1:
    d.x.pixels += pictures.first * d.x.picture_step
    d.y.pixels += pictures.first * d.y.picture_step
    d.bands, d.x_band, d.y_band = bands, d.x.picture_step, d.y.picture_step
    d.x.picture_step, d.y.picture_step = bands * d.x_band, bands * d.y_band
    d.x.count = d.y.count = pictures.count // bands
    cdef Py_ssize_t rows = count_pixels(&d.y) * bands, terms = max(d.window.count, 1) * d.x.channels
    threads = useful_threads(threads, (rows + PACKING_IN_ROWS) * terms * d.y.channels // 32)
    d.column_parts = parts_of_columns(threads, rows, d.y.channels, PACKING_IN_ROWS, 8)
    d.row_parts = threads // d.column_parts
    d.rooms = reserve_rooms(threads, size, (bands - 1) * d.x_band + d.x.channels)
    with nogil:
        share_out(convolve_parts, &d, threads, threads)
    return 0


def convolve(
    cnp.ndarray x not None, cnp.ndarray weights not None, cnp.ndarray bias, cnp.ndarray y not None,
    cnp.ndarray taps not None, stride, blocking, int threads, bint adds=False,
):
    cdef Direct d
    d.x, d.y, d.window = pictures_of(x), pictures_of(y), window_of(taps, stride)
    d.weights, d.bias, d.adds = weights_of(weights), <real*>address(bias), adds
    cdef Py_ssize_t runs = max(d.window.count, 1)
    cdef Py_ssize_t most_terms = blocking.terms, packed_bytes = blocking.packed_bytes
    d.depth = min(even_part(d.x.channels, max(most_terms // runs, 1), 16), d.x.channels)
    d.width = max(packed_bytes // (runs * d.depth * PANEL * <Py_ssize_t>sizeof(real)), 1) * PANEL
    cdef Py_ssize_t size = runs * (d.depth * d.width + sizeof(Rows) // sizeof(real))
    cdef Py_ssize_t bands = count_bands(&d)
    cdef Py_ssize_t banded = d.y.count // bands * bands
    if banded > 0:
        convolve_pictures(d, Span(0, banded), bands, size, threads)
    if banded < d.y.count:
        convolve_pictures(d, Span(banded, d.y.count - banded), 1, size, threads)
