# The writing passes: y in forward, dx and dresidual in backward.
#
# Arrays of one size often start at the same offset in a page, and a load then waits for an earlier store
# (4K aliasing). Hence several vectors are loaded before any is stored, and the runs take long turns.

cdef enum:
    # A shorter run would spend its time on the partly written cache lines at its ends.
    MIN_STREAMED_RUN = 512


cdef struct Source:
    # The coefficients of a band's elements: always `fixed`, or else those of a table that repeats.
    Coefficients fixed
    const real* table
    Py_ssize_t period


cdef inline Pair result_at(
    Pass kind, Arrays a, Band piece, Source source, Py_ssize_t i, Py_ssize_t n
) noexcept nogil:
    cdef Coefficients k = source.fixed if source.period == 0 else of_columns(kind, source.table + i)
    return evaluate_in(kind, a, piece, k, 0, i, n)


cdef inline void put_all(
    Pass kind, bint streamed, Arrays a, const Pair* results, int count, Py_ssize_t at
) noexcept nogil:
    """`dresidual` is never streamed: two streams at like offsets in their pages can be ten times slower."""
    cdef int j
    for j in range(count):
        if streamed:
            stream(a.out + at + j * LANES, results[j].first)
        else:
            store(a.out + at + j * LANES, results[j].first, LANES)
    if kind == INPUT_GRADIENT and a.dresidual != NULL:
        for j in range(count):
            store(a.dresidual + at + j * LANES, results[j].second, LANES)


cdef inline void write_vectors(
    Pass kind, bint streamed, int count, Arrays a, Band piece, Source source, Py_ssize_t i
) noexcept nogil:
    cdef Pair results[GROUP]
    cdef Py_ssize_t j, at = piece.start + i, ahead = min(piece.ahead, <Py_ssize_t>PREFETCH_BYTES)
    for j in range(count):
        if count == GROUP and j * LANES % LINE == 0 and piece.ahead != 0:
            prefetch_inputs(kind, a, at + j * LANES, piece.ahead)
            if not streamed:
                prefetch(a.out + at + j * LANES, ahead)
            if kind == INPUT_GRADIENT and a.dresidual != NULL:
                prefetch(a.dresidual + at + j * LANES, ahead)
        results[j] = result_at(kind, a, piece, source, i + j * LANES, LANES)
    put_all(kind, streamed, a, results, count, at)


cdef inline void write_piece(Pass kind, bint streamed, Arrays a, Band piece, Source source) noexcept nogil:
    """One run. If streamed, it is whole cache lines."""
    cdef Py_ssize_t i = 0, last = piece.length - LANES
    cdef bint ragged = not streamed and piece.length % LANES != 0
    cdef Pair end
    if ragged and last < 0:
        end = result_at(kind, a, piece, source, 0, piece.length)
        store(a.out + piece.start, end.first, piece.length)
        if kind == INPUT_GRADIENT and a.dresidual != NULL:
            store(a.dresidual + piece.start, end.second, piece.length)
        return
    # Partial stores are slow, so a last vector overlaps the one before. It is computed first, since `out`
    # may be an input.
    end.first = end.second = splat(0)
    if ragged:
        end = result_at(kind, a, piece, source, last, LANES)
    while i + GROUP * LANES <= piece.length:
        write_vectors(kind, streamed, GROUP, a, piece, source, i)
        i += GROUP * LANES
    while i <= last:
        write_vectors(kind, streamed, 1, a, piece, source, i)
        i += LANES
    if ragged:
        put_all(kind, False, a, &end, 1, piece.start + last)


cdef inline void write_turn(
    Pass kind, bint streamed, int runs, Arrays a, Band band, Source source, Py_ssize_t i, Py_ssize_t n
) noexcept nogil:
    """Elements i to i + n of each run."""
    band.start, band.length = band.start + i, n
    if band.mask != NULL:
        band.mask += i
    for _ in range(runs):
        write_piece(kind, streamed, a, band, source)
        band.start += band.stride


cdef inline void write_band(
    Pass kind, bint stream, int runs, Arrays a, Band band, Source source
) noexcept nogil:
    cdef const real* table = source.table
    cdef Py_ssize_t n, i = 0, lines_start = 0, lines_end = 0
    if stream and band.length >= MIN_STREAMED_RUN and (runs == 1 or band.stride % LINE == 0):
        lines_start = (0 - <size_t>(a.out + band.start) // sizeof(element)) % LINE
        lines_end = band.length - (band.length - lines_start) % LINE
    while i < band.length:
        if source.period != 0:
            source.table = table + i % source.period
        if lines_start <= i < lines_end:
            n = min(lines_end - i, <Py_ssize_t>TURN)
            write_turn(kind, True, runs, a, band, source, i, n)
        else:
            n = lines_start if i < lines_start else min(band.length - i, <Py_ssize_t>TURN)
            write_turn(kind, False, runs, a, band, source, i, n)
        i += n


cdef inline int runs_to_write(Pass kind, const Job* job) noexcept nogil:
    """In the cache, more than two only get in each other's way."""
    return runs_of(kind) if job.stream else 2


cdef inline void write_along(Pass kind, bint unmasked, const Job* job, Arrays a, Tile tile) noexcept nogil:
    cdef Py_ssize_t c, row = tile.row, stop = tile.row + tile.rows
    cdef Source source
    cdef Band band
    cdef int runs = runs_to_write(kind, job)
    source.table, source.period = NULL, 0
    while row < stop:
        runs = <int>min(runs, stop - row) if job.mask == NULL else 1
        for c in range(tile.channel, tile.channel + tile.channels):
            source.fixed, band = of_channel(kind, job, c), band_along(job, tile, row, c)
            if unmasked:
                band.mask = NULL
            write_band(kind, job.stream, runs, a, band, source)
        row += runs


cdef inline void write_small_planes(Pass kind, const Job* job, Arrays a, Tile tile) noexcept nogil:
    """Go straight through memory, with nothing to set up for a plane but its coefficients."""
    cdef Py_ssize_t row, c
    cdef Source source
    cdef Band band
    source.table, source.period = NULL, 0
    for row in range(tile.row, tile.row + tile.rows):
        band = band_along(job, tile, row, tile.channel)
        band.mask = NULL
        for c in range(tile.channel, tile.channel + tile.channels):
            source.fixed = of_channel(kind, job, c)
            write_piece(kind, False, a, band, source)
            band.start += job.tiling.inner


cdef inline void write_across(Pass kind, const Job* job, Arrays a, Tile tile) noexcept nogil:
    cdef real* table = (<Tables*>own_room(job.workspace)).coefficients
    cdef Band band = band_across(job, tile)
    cdef Source source
    cdef Py_ssize_t start = band.start, width = band.length, pitch = band.stride
    # Whole rows follow each other in memory, so any number of them is one run, with no tail at each end.
    cdef bint joined = width == pitch and job.mask == NULL
    cdef int runs = runs_to_write(kind, job)
    cdef Py_ssize_t step, row = 0, share = tile.rows // runs if job.mask == NULL else 0
    spread(kind, job, tile, min(width + TURN, tile.rows * width) if joined else width, table)
    # The compiler cannot know that a width is positive.
    source.fixed, source.table, source.period = of_columns(kind, table), table, max(width, 1)
    if job.stream and pitch % LINE != 0:
        share -= share % LINE  # so that the runs start at the same place in a cache line
    band.stride = share * pitch

    if share == 0:
        runs = 1
    while row < tile.rows:
        step = 1 if not joined else share if runs > 1 else tile.rows - row
        band.start, band.length = start + row * pitch, step * width
        if job.mask == NULL or job.mask[tile.row + row]:
            write_band(kind, job.stream, runs, a, band, source)
        else:
            memset(a.out + band.start, 0, width * sizeof(element))
            if a.dresidual != NULL:
                memset(a.dresidual + band.start, 0, width * sizeof(element))
        row += step
        if row == share:  # the rows that are left over make one run
            row, runs = share * runs, 1


cdef inline void walk_tile(Pass kind, bint unmasked, const Job* job, Arrays a, Tile tile) noexcept nogil:
    if job.tiling.across:
        write_across(kind, job, a, tile)
    elif unmasked and tile.length < TURN // 2:
        write_small_planes(kind, job, a, tile)
    else:
        write_along(kind, unmasked, job, a, tile)


cdef inline void write_tile(Pass kind, const Job* job, Tile tile) noexcept nogil:
    if job.arrays.residual != NULL or job.mask != NULL or job.arrays.ceiling != 0:
        walk_tile(kind, False, job, job.arrays, tile)
    elif job.arrays.relu:
        walk_tile(kind, True, job, without_residual(job.arrays, True), tile)
    else:
        walk_tile(kind, True, job, without_residual(job.arrays, False), tile)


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
