# The innermost product of every layer: a tile of results that is summed in registers.
#
# A result's terms are added one after another, and then its addends. So its bits depend neither on the tile's
# size nor on its place in the tile.

cdef enum:
    # With so few rows, `a` needs no packing: they fit one set of the L1 cache, however far apart they lie.
    HEIGHT = 6
    LOW_HEIGHT = 4
    VECTORS = REGISTERS // 8
    PANEL = VECTORS * LANES  # the columns of a whole tile


cdef struct Rows:
    real* at[HEIGHT]


cdef struct Tile:
    # c[r, j] = the sum, over the runs and their terms k, of a[run].at[r][k * a_step] * b[term, j]
    Py_ssize_t rows, columns
    const Rows* a  # all HEIGHT rows must be readable
    Py_ssize_t runs, length, a_step
    const real* b  # in whole vectors
    Py_ssize_t b_pitch
    const Rows* addends
    Py_ssize_t addend_count
    Rows c
    const char* ahead  # is prefetched with each term, and moves on by `ahead_step` bytes
    Py_ssize_t ahead_step
    # A narrow tile would leave registers idle, so it may have further bands of rows, at these offsets.
    # It then has whole vectors, and any rows past `rows` repeat the last.
    Py_ssize_t bands, a_band, c_band, addend_band


cdef inline void set_rows(Rows* rows, const real* first, Py_ssize_t pitch) noexcept nogil:
    cdef int r
    for r in range(HEIGHT):
        rows.at[r] = <real*>first + r * pitch


cdef inline Py_ssize_t rows_of_next_tile(Py_ssize_t left) noexcept nogil:
    """Seven or eight rows make two low tiles, which waste less than a high one and a low one."""
    if HEIGHT < left <= 2 * LOW_HEIGHT:
        return LOW_HEIGHT
    return min(left, <Py_ssize_t>HEIGHT)


cdef inline Py_ssize_t most_bands(Py_ssize_t columns) noexcept nogil:
    return VECTORS if columns == LANES else 2 if VECTORS == 4 and columns == 2 * LANES else 1


cdef inline Py_ssize_t count_row_tiles(Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    return divide_up(rows, HEIGHT * most_bands(columns))


cdef inline void shape_next_tile(
    Tile* tile, Py_ssize_t left, Py_ssize_t a_pitch, Py_ssize_t c_pitch
) noexcept nogil:
    """Choose the rows and the bands of a tile whose rows are evenly spaced, of which so many are left."""
    cdef Py_ssize_t bands = most_bands(tile.columns)
    if bands == 1 or left < bands * LOW_HEIGHT:
        tile.bands, tile.rows = 1, rows_of_next_tile(left)
        return
    tile.bands = bands
    tile.rows = HEIGHT if left >= bands * HEIGHT and left != 2 * bands * LOW_HEIGHT else LOW_HEIGHT
    tile.a_band, tile.c_band = tile.rows * a_pitch, tile.rows * c_pitch
    tile.addend_band = tile.c_band if tile.addends == &tile.c else 0


cdef inline void prefetch_results(const Tile* tile, Py_ssize_t values_ahead) noexcept nogil:
    cdef Py_ssize_t band, r, column
    for band in range(tile.bands):
        for r in range(tile.rows):
            for column from 0 <= column < tile.columns by LINE:
                prefetch(tile.c.at[r] + column, (band * tile.c_band + values_ahead) * sizeof(real))


cdef void_not_inlined deliver_part(const Tile* tile, const Rows* sums) noexcept nogil:
    cdef Py_ssize_t r, column, addend, n
    cdef vec total
    for column from 0 <= column < tile.columns by LANES:
        n = min(tile.columns - column, <Py_ssize_t>LANES)
        for r in range(tile.rows):
            total = load_real(sums.at[r] + column, LANES)
            for addend in range(tile.addend_count):
                total = load_real(tile.addends[addend].at[r] + column, n) + total
            store_real(tile.c.at[r] + column, total, n)


cdef enum Action:
    CLEAR
    MULTIPLY  # add the row's element at `at`, times the columns
    ADD
    STORE


cdef struct Shape:
    # All but the offset from one band to the next are constants, once inlined.
    int height, vectors, bands
    Py_ssize_t band


cdef inline void do_vector(
    Action action, Shape shape, vec* total, real* row, Py_ssize_t at, const real* b, int v
) noexcept nogil:
    cdef Py_ssize_t band = v // shape.vectors * shape.band, column = v % shape.vectors * LANES
    if action == CLEAR:
        total[v] = splat(0)
    elif action == MULTIPLY:
        total[v] = multiply_add(splat(row[at + band]), load_real(b + column, LANES), total[v])
    elif action == ADD:
        total[v] = load_real(row + band + column, LANES) + total[v]
    else:
        store_real(row + band + column, total[v], LANES)


# These two are written out. GCC unrolls nested loops only after it has given the sums a place in memory.
cdef inline void do_row(
    Action action, Shape shape, vec* sums, real* row, Py_ssize_t at, const real* b
) noexcept nogil:
    do_vector(action, shape, sums, row, at, b, 0)
    if shape.vectors * shape.bands > 1:
        do_vector(action, shape, sums, row, at, b, 1)
    if shape.vectors * shape.bands > 2:
        do_vector(action, shape, sums, row, at, b, 2)
    if shape.vectors * shape.bands > 3:
        do_vector(action, shape, sums, row, at, b, 3)


cdef inline void do_tile(
    Action action, Shape shape, vec* sums, const Rows* rows, Py_ssize_t at, const real* b
) noexcept nogil:
    do_row(action, shape, sums, rows.at[0], at, b)
    do_row(action, shape, sums + VECTORS, rows.at[1], at, b)
    do_row(action, shape, sums + 2 * VECTORS, rows.at[2], at, b)
    do_row(action, shape, sums + 3 * VECTORS, rows.at[3], at, b)
    if shape.height > LOW_HEIGHT:
        do_row(action, shape, sums + 4 * VECTORS, rows.at[4], at, b)
        do_row(action, shape, sums + 5 * VECTORS, rows.at[5], at, b)


cdef inline void multiply_sized(int height, int vectors, int bands, Tile* tile) noexcept nogil:
    cdef vec sums[HEIGHT * VECTORS]
    cdef vec spilled[HEIGHT * VECTORS]
    cdef Shape of_a = Shape(height, vectors, bands, tile.a_band)
    cdef Shape of_c = Shape(height, vectors, bands, tile.c_band)
    cdef Shape of_addends = Shape(height, vectors, bands, tile.addend_band)
    cdef const real* b = tile.b
    cdef const char* ahead = tile.ahead
    cdef Py_ssize_t run, at, addend, end = tile.length * tile.a_step
    cdef Rows a, spare
    do_tile(CLEAR, of_c, sums, &tile.c, 0, NULL)
    for run in range(tile.runs):
        a, at = tile.a[run], 0
        while at != end:
            if bands == 1:
                prefetch_far(ahead)
            do_tile(MULTIPLY, of_a, sums, &a, at, b)
            at, b, ahead = at + tile.a_step, b + tile.b_pitch, ahead + tile.ahead_step
    tile.ahead = ahead
    if bands > 1 or (tile.rows == height and tile.columns == vectors * LANES):
        for addend in range(tile.addend_count):
            do_tile(ADD, of_addends, sums, tile.addends + addend, 0, NULL)
        do_tile(STORE, of_c, sums, &tile.c, 0, NULL)
    else:
        set_rows(&spare, <real*>spilled, PANEL)
        do_tile(STORE, of_c, sums, &spare, 0, NULL)
        deliver_part(tile, &spare)


cdef inline void multiply_of_height(int height, Tile* tile) noexcept nogil:
    if tile.columns > PANEL - LANES:
        multiply_sized(height, VECTORS, 1, tile)
    elif tile.bands == VECTORS:
        multiply_sized(height, 1, VECTORS, tile)
    elif VECTORS > 2 and tile.bands == 2:
        multiply_sized(height, 2, 2, tile)
    elif VECTORS > 2 and tile.columns > 2 * LANES:
        multiply_sized(height, VECTORS - 1, 1, tile)
    elif VECTORS > 2 and tile.columns > LANES:
        multiply_sized(height, 2, 1, tile)
    else:
        multiply_sized(height, 1, 1, tile)


# Inlined, it would lose its registers to the loops around it.
cdef void_not_inlined multiply_tile(Tile* tile) noexcept nogil:
    if tile.rows > LOW_HEIGHT:
        multiply_of_height(HEIGHT, tile)
    else:
        multiply_of_height(LOW_HEIGHT, tile)
