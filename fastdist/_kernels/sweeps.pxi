# The writing passes: y in forward, dx and dresidual in backward.

cdef enum:
    # A shorter run would spend its time on the partly written cache lines at its ends.
    MIN_STREAMED_RUN = 512


cdef inline void write_step(
    Pass kind, int runs, Arrays a, Band band, Coefficients k, Py_ssize_t i, Py_ssize_t n, bint streamed
) noexcept nogil:
    cdef Pair results[STREAMS]
    cdef Py_ssize_t at
    cdef int run
    # All loads first: a load that follows a store to the same offset in another page has to wait.
    for run in range(runs):
        results[run] = evaluate_in(kind, runs, a, band, k, run, i, n)
    for run in range(runs):
        at = band.start + run * band.stride + i
        put(a.out + at, results[run].first, n, streamed)
        if kind == INPUT_GRADIENT and a.dresidual != NULL:
            put(a.dresidual + at, results[run].second, n, streamed)


cdef inline void put(element* target, vec v, Py_ssize_t n, bint streamed) noexcept nogil:
    if streamed:
        stream(target, v)
    else:
        prefetch(target, PREFETCH_BYTES)
        store(target, v, n)


cdef inline void write_band(
    Pass kind, int runs, const Job* job, Band band, Coefficients k, const real* table, Py_ssize_t period
) noexcept nogil:
    """`k` is for the first vector. With a `table`, which repeats after `period`, the others' differ."""
    cdef Arrays a = job.arrays
    cdef bint across = table != NULL
    cdef bint streamed = (
        job.stream and band.length >= MIN_STREAMED_RUN and (runs == 1 or band.stride % LANES == 0)
    )
    cdef Py_ssize_t column, i = 0
    if streamed:
        i = (0 - <size_t>(a.out + band.start) // sizeof(element)) % LANES
        if i > 0:
            write_step(kind, runs, a, band, k, 0, i, False)
    column = i
    while i + LANES <= band.length:
        if across:
            k = of_columns(kind, table + column)
            column += LANES
            if column >= period:
                column -= period
        write_step(kind, runs, a, band, k, i, LANES, streamed)
        i += LANES
    if i < band.length:
        if across:
            k = of_columns(kind, table + column)
        write_step(kind, runs, a, band, k, i, band.length - i, False)


cdef inline void write_along(Pass kind, const Job* job, Tile tile) noexcept nogil:
    cdef Py_ssize_t c, row = tile.row, stop = tile.row + tile.rows
    while row + STREAMS <= stop and job.mask == NULL:
        for c in range(tile.channel, tile.channel + tile.channels):
            write_band(kind, STREAMS, job, band_along(job, tile, row, c), of_channel(kind, job, c), NULL, 0)
        row += STREAMS
    while row < stop:
        for c in range(tile.channel, tile.channel + tile.channels):
            write_band(kind, 1, job, band_along(job, tile, row, c), of_channel(kind, job, c), NULL, 0)
        row += 1


cdef inline void write_across(Pass kind, const Job* job, Tile tile) noexcept nogil:
    cdef real table_room[COEFFICIENTS * TABLE + 16]
    cdef real* table = line_aligned(table_room)
    cdef Band band = band_across(job, tile)
    cdef Py_ssize_t start = band.start, width = band.length, pitch = band.stride
    cdef Py_ssize_t period = round_up(LANES, width)
    # Whole rows follow each other in memory, so any number of them is one run, with no tail at each end.
    cdef bint joined = width == pitch and job.mask == NULL
    cdef Py_ssize_t step, row = 0, share = tile.rows // STREAMS if job.mask == NULL else 0
    spread(kind, job, tile, period, table)

    step = share if joined else 1
    band.stride, band.length = share * pitch, step * width
    while row < share:
        band.start = start + row * pitch
        write_band(kind, STREAMS, job, band, of_columns(kind, table), table, period)
        row += step

    row = share * STREAMS
    step = tile.rows - row if joined else 1
    band.length = step * width
    while row < tile.rows:
        band.start = start + row * pitch
        if job.mask == NULL or job.mask[tile.row + row]:
            write_band(kind, 1, job, band, of_columns(kind, table), table, period)
        else:
            memset(job.arrays.out + band.start, 0, width * sizeof(element))
            if job.arrays.dresidual != NULL:
                memset(job.arrays.dresidual + band.start, 0, width * sizeof(element))
        row += step


cdef inline void write_tile(Pass kind, const Job* job, Tile tile) noexcept nogil:
    if job.tiling.across:
        write_across(kind, job, tile)
    else:
        write_along(kind, job, tile)


cdef void write_tiles(void* argument, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const TileRun* run = <TileRun*>argument
    cdef Py_ssize_t index
    # Last tile first: it is the one that the summing pass left in the cache.
    for index in reversed(range(run.first_tile + start, run.first_tile + stop)):
        if run.kind == NORMALIZE:
            write_tile(NORMALIZE, run.job, tile_at(&run.job.tiling, index))
        else:
            write_tile(INPUT_GRADIENT, run.job, tile_at(&run.job.tiling, index))
    if run.job.stream:
        finish_streams()
