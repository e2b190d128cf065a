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


cdef inline void set_rows(Rows* rows, const real* first, Py_ssize_t pitch) noexcept nogil:
    cdef int r
    for r in range(HEIGHT):
        rows.at[r] = <real*>first + r * pitch


cdef inline Py_ssize_t rows_of_next_tile(Py_ssize_t left) noexcept nogil:
    """Seven or eight rows make two low tiles, which waste less than a high one and a low one."""
    if HEIGHT < left <= 2 * LOW_HEIGHT:
        return LOW_HEIGHT
    return min(left, <Py_ssize_t>HEIGHT)


cdef inline void prefetch_results(const Tile* tile, Py_ssize_t values_ahead) noexcept nogil:
    cdef Py_ssize_t r, column
    for r in range(tile.rows):
        for column from 0 <= column < tile.columns by LINE:
            prefetch(tile.c.at[r] + column, values_ahead * sizeof(real))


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


cdef inline void do_vector(
    Action action, vec* total, real* row, Py_ssize_t at, const real* b, int v
) noexcept nogil:
    if action == CLEAR:
        total[v] = splat(0)
    elif action == MULTIPLY:
        total[v] = multiply_add(splat(row[at]), load_real(b + v * LANES, LANES), total[v])
    elif action == ADD:
        total[v] = load_real(row + v * LANES, LANES) + total[v]
    else:
        store_real(row + v * LANES, total[v], LANES)


# These two are written out. GCC unrolls nested loops only after it has given the sums a place in memory.
cdef inline void do_row(
    Action action, int vectors, vec* sums, real* row, Py_ssize_t at, const real* b
) noexcept nogil:
    do_vector(action, sums, row, at, b, 0)
    if vectors > 1:
        do_vector(action, sums, row, at, b, 1)
    if vectors > 2:
        do_vector(action, sums, row, at, b, 2)
    if vectors > 3:
        do_vector(action, sums, row, at, b, 3)


cdef inline void do_tile(
    Action action, int height, int vectors, vec* sums, const Rows* rows, Py_ssize_t at, const real* b
) noexcept nogil:
    do_row(action, vectors, sums, rows.at[0], at, b)
    do_row(action, vectors, sums + VECTORS, rows.at[1], at, b)
    do_row(action, vectors, sums + 2 * VECTORS, rows.at[2], at, b)
    do_row(action, vectors, sums + 3 * VECTORS, rows.at[3], at, b)
    if height > LOW_HEIGHT:
        do_row(action, vectors, sums + 4 * VECTORS, rows.at[4], at, b)
        do_row(action, vectors, sums + 5 * VECTORS, rows.at[5], at, b)


cdef inline void multiply_sized(int height, int vectors, Tile* tile) noexcept nogil:
    cdef vec sums[HEIGHT * VECTORS]
    cdef vec spilled[HEIGHT * VECTORS]
    cdef const real* b = tile.b
    cdef const char* ahead = tile.ahead
    cdef Py_ssize_t run, at, addend, end = tile.length * tile.a_step
    cdef Rows a, spare
    do_tile(CLEAR, height, vectors, sums, &tile.c, 0, NULL)
    for run in range(tile.runs):
        a, at = tile.a[run], 0
        while at != end:
            prefetch_far(ahead)
            do_tile(MULTIPLY, height, vectors, sums, &a, at, b)
            at, b, ahead = at + tile.a_step, b + tile.b_pitch, ahead + tile.ahead_step
    tile.ahead = ahead
    if tile.rows == height and tile.columns == vectors * LANES:
        for addend in range(tile.addend_count):
            do_tile(ADD, height, vectors, sums, tile.addends + addend, 0, NULL)
        do_tile(STORE, height, vectors, sums, &tile.c, 0, NULL)
    else:
        set_rows(&spare, <real*>spilled, PANEL)
        do_tile(STORE, height, vectors, sums, &spare, 0, NULL)
        deliver_part(tile, &spare)


cdef inline void multiply_of_height(int height, Tile* tile) noexcept nogil:
    if tile.columns > PANEL - LANES:
        multiply_sized(height, VECTORS, tile)
    elif VECTORS > 2 and tile.columns > 2 * LANES:
        multiply_sized(height, VECTORS - 1, tile)
    elif VECTORS > 2 and tile.columns > LANES:
        multiply_sized(height, 2, tile)
    else:
        multiply_sized(height, 1, tile)


# Inlined, it would lose its registers to the loops around it.
cdef void_not_inlined multiply_tile(Tile* tile) noexcept nogil:
    if tile.rows > LOW_HEIGHT:
        multiply_of_height(HEIGHT, tile)
    else:
        multiply_of_height(LOW_HEIGHT, tile)
