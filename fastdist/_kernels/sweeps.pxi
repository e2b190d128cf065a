# The writing passes: y in forward, dx and dresidual in backward.

cdef enum:
    # A shorter run would spend its time on the partly written cache lines at its ends.
    MIN_STREAMED_RUN = 512
    BURST = 4  # cache lines streamed to one run before the next has its turn


cdef struct Cursor:
    # The coefficients of successive vectors: always `fixed`, or else those of a table that repeats.
    Coefficients fixed
    const real* table
    Py_ssize_t period, column


cdef inline Coefficients advance(Pass kind, Cursor* cursor) noexcept nogil:
    cdef Py_ssize_t column = cursor.column
    if cursor.table == NULL:
        return cursor.fixed
    cursor.column = column + LANES - (cursor.period if column + LANES >= cursor.period else 0)
    return of_columns(kind, cursor.table + column)


cdef inline void store_step(
    Pass kind, int runs, Arrays a, Band band, Coefficients k, Py_ssize_t i, Py_ssize_t n
) noexcept nogil:
    cdef Pair results[STREAMS]
    cdef Py_ssize_t at
    cdef int run
    # All loads first: a load that follows a store to the same offset in another page has to wait.
    for run in range(runs):
        results[run] = evaluate_in(kind, runs, a, band, k, run, i, n)
    for run in range(runs):
        at = band.start + run * band.stride + i
        prefetch(a.out + at, band.ahead)
        store(a.out + at, results[run].first, n)
        if kind == INPUT_GRADIENT and a.dresidual != NULL:
            prefetch(a.dresidual + at, band.ahead)
            store(a.dresidual + at, results[run].second, n)


cdef inline void stream_step(
    Pass kind, int runs, Arrays a, Band band, Cursor* cursor, Py_ssize_t i, Py_ssize_t n
) noexcept nogil:
    """Whole cache lines of each run in turn: a line left half written goes to memory in pieces."""
    cdef Py_ssize_t at, part, column = cursor.column
    cdef Pair p
    cdef int run
    for run in range(runs):
        cursor.column = column
        for part in range(n // LANES):
            p = evaluate_in(kind, runs, a, band, advance(kind, cursor), run, i + part * LANES, LANES)
            at = band.start + run * band.stride + i + part * LANES
            stream(a.out + at, p.first)
            if kind == INPUT_GRADIENT and a.dresidual != NULL:
                stream(a.dresidual + at, p.second)


cdef inline void write_band(Pass kind, int runs, const Job* job, Band band, Cursor cursor) noexcept nogil:
    cdef Arrays a = job.arrays
    cdef Py_ssize_t n, i = 0, stop = band.length
    if job.stream and band.length >= MIN_STREAMED_RUN and (runs == 1 or band.stride % LINE == 0):
        stop = (0 - <size_t>(a.out + band.start) // sizeof(element)) % LINE
    # Ordinary stores up to the first whole line, streamed lines, and then ordinary stores again.
    while True:
        while i + LANES <= stop:
            store_step(kind, runs, a, band, advance(kind, &cursor), i, LANES)
            i += LANES
        if i < stop:
            store_step(kind, runs, a, band, advance(kind, &cursor), i, stop - i)
        if stop == band.length:
            return
        i, stop = stop, band.length
        if cursor.table != NULL:
            cursor.column = i % cursor.period
        while i + LINE <= stop:
            n = min((stop - i) // LINE, <Py_ssize_t>BURST) * LINE
            stream_step(kind, runs, a, band, &cursor, i, n)
            i += n


cdef inline void write_along(Pass kind, const Job* job, Tile tile) noexcept nogil:
    cdef Py_ssize_t c, row = tile.row, stop = tile.row + tile.rows
    while row + STREAMS <= stop and job.mask == NULL:
        for c in range(tile.channel, tile.channel + tile.channels):
            write_band(kind, STREAMS, job, band_along(job, tile, row, c), fixed_cursor(kind, job, c))
        row += STREAMS
    while row < stop:
        for c in range(tile.channel, tile.channel + tile.channels):
            write_band(kind, 1, job, band_along(job, tile, row, c), fixed_cursor(kind, job, c))
        row += 1


cdef inline Cursor fixed_cursor(Pass kind, const Job* job, Py_ssize_t channel) noexcept nogil:
    cdef Cursor cursor
    cursor.fixed, cursor.table, cursor.period, cursor.column = of_channel(kind, job, channel), NULL, 0, 0
    return cursor


cdef inline void write_across(Pass kind, const Job* job, Tile tile) noexcept nogil:
    cdef real table_room[COEFFICIENTS * TABLE + 16]
    cdef real* table = line_aligned(table_room)
    cdef Band band = band_across(job, tile)
    cdef Cursor cursor
    cdef Py_ssize_t start = band.start, width = band.length, pitch = band.stride
    cdef Py_ssize_t period = round_up(LANES, width)
    # Whole rows follow each other in memory, so any number of them is one run, with no tail at each end.
    cdef bint joined = width == pitch and job.mask == NULL
    cdef Py_ssize_t step, row = 0, share = tile.rows // STREAMS if job.mask == NULL else 0
    spread(kind, job, tile, period, table)
    cursor.fixed, cursor.table, cursor.period, cursor.column = of_columns(kind, table), table, period, 0
    if job.stream and pitch % LINE != 0:
        share -= share % LINE  # so that the runs start at the same place in a cache line

    step = share if joined else 1
    band.stride, band.length = share * pitch, step * width
    while row < share:
        band.start = start + row * pitch
        write_band(kind, STREAMS, job, band, cursor)
        row += step

    row = share * STREAMS
    step = tile.rows - row if joined else 1
    band.length = step * width
    while row < tile.rows:
        band.start = start + row * pitch
        if job.mask == NULL or job.mask[tile.row + row]:
            write_band(kind, 1, job, band, cursor)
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
