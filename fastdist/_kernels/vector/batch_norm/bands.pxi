# What the walks share: the job, a band of rows, and its coefficients as vectors.

from libc.string cimport memcpy, memset

cdef enum:
    TURN = 256  # elements written to one run before the next has its turn
    TABLE = WHOLE_ROW + TURN + 16  # a row of spread coefficients, with room for a turn from its end


cdef struct Tables:
    # A thread's room, when it walks across the channels.
    real coefficients[COEFFICIENTS * TABLE]
    real recent_sums[2 * TABLE]
    double total_sums[2 * TABLE]


cdef struct Job:
    Tiling tiling
    Arrays arrays
    const uint8_t* mask  # (outer, inner); optional
    real* coefficients  # (COEFFICIENTS, channels)
    double* partial_sums  # (chunks, 2, channels)
    bint stream  # the output is too large to be worth caching
    Py_ssize_t ahead  # bytes to prefetch, or 0
    char* workspace


cdef struct TileRun:
    const Job* job
    Pass kind
    Py_ssize_t first_tile


cdef struct Band:
    # Runs of consecutive elements, `stride` apart, with the same coefficients.
    Py_ssize_t start, stride, length
    Py_ssize_t ahead
    const uint8_t* mask  # one byte an element; only in a band of one run


cdef inline int runs_of(Pass kind) noexcept nogil:
    """Backward reads two arrays."""
    return STREAMS if kind == MOMENTS or kind == NORMALIZE else STREAMS // 2


cdef inline Pair evaluate_in(
    Pass kind, Arrays a, Band band, Coefficients k, int run, Py_ssize_t i, Py_ssize_t n
) noexcept nogil:
    cdef Pair p = evaluate(kind, a, k, band.start + run * band.stride + i, n)
    if band.mask != NULL:
        p.first = keep_masked(p.first, band.mask + i, n)
        p.second = keep_masked(p.second, band.mask + i, n)
    return p


cdef inline Band band_along(const Job* job, Tile tile, Py_ssize_t row, Py_ssize_t channel) noexcept nogil:
    cdef Band band
    band.stride = job.tiling.channels * job.tiling.inner
    band.start = row * band.stride + channel * job.tiling.inner + tile.offset
    band.length = tile.length
    band.ahead = job.ahead
    band.mask = job.mask
    if job.mask != NULL:
        band.mask += row * job.tiling.inner + tile.offset
    return band


cdef inline Band band_across(const Job* job, Tile tile) noexcept nogil:
    """The tile's first row, with the distance between rows as its stride."""
    cdef Band band = band_along(job, tile, tile.row, tile.channel)
    band.length = tile.channels * job.tiling.inner
    band.mask = NULL
    if band.length < band.stride and job.ahead != 0:
        band.ahead = band.stride * sizeof(element)
    return band


cdef inline Coefficients of_channel(Pass kind, const Job* job, Py_ssize_t channel) noexcept nogil:
    cdef Coefficients k
    cdef const real* column = job.coefficients + channel
    cdef Py_ssize_t pitch = job.tiling.channels
    k.center = k.scale = k.shift = k.slope = k.offset = splat(column[CENTER * pitch])
    if kind != MOMENTS:
        k.scale, k.shift = splat(column[SCALE * pitch]), splat(column[SHIFT * pitch])
    if kind == INPUT_GRADIENT:
        k.slope, k.offset = splat(column[SLOPE * pitch]), splat(column[OFFSET * pitch])
    return k


cdef inline Coefficients of_columns(Pass kind, const real* columns) noexcept nogil:
    cdef Coefficients k
    k.center = k.scale = k.shift = k.slope = k.offset = load_real(columns + CENTER * TABLE, LANES)
    if kind != MOMENTS:
        k.scale = load_real(columns + SCALE * TABLE, LANES)
        k.shift = load_real(columns + SHIFT * TABLE, LANES)
    if kind == INPUT_GRADIENT:
        k.slope = load_real(columns + SLOPE * TABLE, LANES)
        k.offset = load_real(columns + OFFSET * TABLE, LANES)
    return k


cdef void spread(Pass kind, const Job* job, Tile tile, Py_ssize_t columns, real* table) noexcept nogil:
    """Lay the tile's coefficients out as its elements lie in memory, repeating past the end of a row."""
    cdef Py_ssize_t row, c, i, filled, inner = job.tiling.inner
    cdef const real* source
    cdef real* target
    for row in range(coefficients_used(kind)):
        source = job.coefficients + row * job.tiling.channels + tile.channel
        target = table + row * TABLE
        if inner == 1:
            memcpy(target, source, tile.channels * sizeof(real))
        else:
            for c in range(tile.channels):
                for i in range(divide_up(inner, LANES)):
                    store_real(target + c * inner + i * LANES, splat(source[c]), LANES)
        filled = tile.channels * inner
        while filled < columns + LANES:
            memcpy(target + filled, target, min(filled, columns + LANES - filled) * sizeof(real))
            filled *= 2
