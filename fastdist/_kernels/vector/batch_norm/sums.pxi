# The summing passes: two sums per channel and chunk, in float64. Backward's also stores dresidual.

cdef enum:
    # Additions into a `real` before it is emptied into a float64. A long float32 sum loses digits.
    FLUSH_EVERY = 32
    KEPT_CHANNELS = 64  # of small planes, whose sums are kept at a time


cdef struct ColumnSums:
    real* recent  # (2, TABLE)
    double* total  # (2, TABLE)
    Py_ssize_t columns, additions


cdef inline Pair sum_step(
    Pass kind, int runs, Arrays a, Band band, Coefficients k, Py_ssize_t i, Py_ssize_t n
) noexcept nogil:
    cdef int run
    cdef Pair p[STREAMS]
    cdef Pair total
    if runs > 1:
        band.mask = NULL
    for run in range(runs):
        p[run] = evaluate_in(kind, a, band, k, run, i, n)
    if kind == GRADIENT_SUMS and a.dresidual != NULL:
        for run in range(runs):
            store(a.dresidual + band.start + run * band.stride + i, p[run].first, n)
    total.first, total.second = p[0].first, p[0].first * p[0].second
    for run in range(1, runs):
        total.first = total.first + p[run].first
        total.second = multiply_add(p[run].first, p[run].second, total.second)
    total.first, total.second = keep_first(total.first, n), keep_first(total.second, n)
    return total


cdef inline void prefetch_band(Pass kind, int runs, Arrays a, Band band, Py_ssize_t i) noexcept nogil:
    cdef int run
    if band.ahead == 0:
        return
    for run in range(runs):
        prefetch_inputs(kind, a, band.start + run * band.stride + i, band.ahead)
        if kind == GRADIENT_SUMS and a.dresidual != NULL:
            prefetch(a.dresidual + band.start + run * band.stride + i, band.ahead)


cdef inline void add_to(Pair* total, Pair p) noexcept nogil:
    total.first, total.second = total.first + p.first, total.second + p.second


cdef inline void add_tail(
    Pass kind, int runs, Arrays a, Band band, Coefficients k, Pair* totals
) noexcept nogil:
    """Add what the band has beyond whole widest vectors."""
    cdef Py_ssize_t part, n
    cdef Pair p
    for part in range(PARTS):
        if band.length < WIDEST:
            n = min(band.length - part * LANES, <Py_ssize_t>LANES)
            if n > 0:
                add_to(totals + part, sum_step(kind, runs, a, band, k, part * LANES, n))
        else:  # partial loads are slow, so these overlap what came before
            n = min(band.length % WIDEST - (PARTS - 1 - part) * LANES, <Py_ssize_t>LANES)
            if n > 0:
                p = sum_step(kind, runs, a, band, k, band.length - (PARTS - part) * LANES, LANES)
                add_to(totals + part, Pair(keep_last(p.first, n), keep_last(p.second, n)))


cdef inline void add_stretch(
    Pass kind, int runs, Arrays a, Band band, Coefficients k, Py_ssize_t i, Py_ssize_t stop, Pair* totals
) noexcept nogil:
    cdef Py_ssize_t part
    while i + WIDEST <= stop:
        if LINE <= WIDEST or i % LINE == 0:
            prefetch_band(kind, runs, a, band, i)
        for part in range(PARTS):
            add_to(&totals[part], sum_step(kind, runs, a, band, k, i + part * LANES, LANES))
        i += WIDEST
    if i < stop:
        add_tail(kind, runs, a, band, k, totals)


cdef inline void clear_totals(Pair* totals) noexcept nogil:
    cdef Py_ssize_t part
    for part in range(PARTS):
        totals[part].first = totals[part].second = splat(0)


cdef inline void flush_totals(Pair* totals, double* first, double* second) noexcept nogil:
    cdef Py_ssize_t part
    for part in range(PARTS // 2):
        add_to(&totals[part], totals[part + PARTS // 2])
    if PARTS == 4:
        add_to(&totals[0], totals[PARTS // 4])
    first[0] += sum_lanes(totals[0].first)
    second[0] += sum_lanes(totals[0].second)


cdef inline void sum_along_band(
    Pass kind, int runs, Arrays a, Band band, Coefficients k, double* first, double* second
) noexcept nogil:
    cdef Py_ssize_t i
    cdef Pair totals[PARTS]
    for i from 0 <= i < band.length by FLUSH_EVERY * WIDEST:
        clear_totals(totals)
        add_stretch(kind, runs, a, band, k, i, min(band.length, i + FLUSH_EVERY * WIDEST), totals)
        flush_totals(totals, first, second)


cdef inline void sum_small_planes(
    Pass kind, const Job* job, Arrays a, Tile tile, double* first, double* second
) noexcept nogil:
    """Keep each channel's vector of sums over several bands, since adding up its lanes is slow."""
    cdef Py_ssize_t row, c, part
    cdef Pair kept[KEPT_CHANNELS * PARTS]
    cdef Pair totals[PARTS]
    cdef Coefficients k
    cdef Band band
    for c in range(tile.channels):
        clear_totals(kept + c * PARTS)
    for row from tile.row <= row < tile.row + tile.rows by runs_of(kind):
        band = band_along(job, tile, row, tile.channel)
        for c in range(tile.channels):
            for part in range(PARTS):
                totals[part] = kept[c * PARTS + part]
            k = of_channel(kind, job, tile.channel + c)
            add_stretch(kind, runs_of(kind), a, band, k, 0, band.length, totals)
            for part in range(PARTS):
                kept[c * PARTS + part] = totals[part]
            band.start += job.tiling.inner
    for c in range(tile.channels):
        flush_totals(kept + c * PARTS, first + tile.channel + c, second + tile.channel + c)


cdef inline void sum_along(
    Pass kind, const Job* job, Arrays a, Tile tile, double* first, double* second
) noexcept nogil:
    cdef Py_ssize_t c, row = tile.row, stop = tile.row + tile.rows, end = tile.channel + tile.channels
    cdef Py_ssize_t bands_between_flushes = FLUSH_EVERY // divide_up(tile.length, WIDEST)
    cdef Tile some = tile
    cdef Band band
    while row + runs_of(kind) <= stop and job.mask == NULL:
        if bands_between_flushes > 0 and tile.length >= WIDEST:
            some.row = row
            some.rows = min(bands_between_flushes, (stop - row) // runs_of(kind)) * runs_of(kind)
            for c from tile.channel <= c < end by KEPT_CHANNELS:
                some.channel, some.channels = c, min(end - c, <Py_ssize_t>KEPT_CHANNELS)
                sum_small_planes(kind, job, a, some, first, second)
            row += some.rows
            continue
        for c in range(tile.channel, end):
            band = band_along(job, tile, row, c)
            sum_along_band(kind, runs_of(kind), a, band, of_channel(kind, job, c), first + c, second + c)
        row += runs_of(kind)
    while row < stop:
        for c in range(tile.channel, end):
            band = band_along(job, tile, row, c)
            sum_along_band(kind, 1, a, band, of_channel(kind, job, c), first + c, second + c)
        row += 1


cdef void flush(ColumnSums* sums) noexcept nogil:
    cdef Py_ssize_t row, i
    for row in range(2):
        for i in range(row * TABLE, row * TABLE + sums.columns):
            sums.total[i] += sums.recent[i]
            sums.recent[i] = 0
    sums.additions = 0


cdef inline void add_to_columns(real* recent, Pair p) noexcept nogil:
    store_real(recent, load_real(recent, LANES) + p.first, LANES)
    store_real(recent + TABLE, load_real(recent + TABLE, LANES) + p.second, LANES)


cdef inline void sum_across_band(
    Pass kind, int runs, Arrays a, Band band, const real* table, ColumnSums* sums
) noexcept nogil:
    cdef Py_ssize_t j, i = 0
    cdef real* recent = sums.recent
    while i + LINE <= band.length:
        prefetch_band(kind, runs, a, band, i)
        for j in range(LINE // LANES):
            add_to_columns(recent + i, sum_step(kind, runs, a, band, of_columns(kind, table + i), i, LANES))
            i += LANES
    while i + LANES <= band.length:
        add_to_columns(recent + i, sum_step(kind, runs, a, band, of_columns(kind, table + i), i, LANES))
        i += LANES
    if i < band.length:
        add_to_columns(
            recent + i, sum_step(kind, runs, a, band, of_columns(kind, table + i), i, band.length - i)
        )
    sums.additions += 1
    if sums.additions == FLUSH_EVERY:
        flush(sums)


cdef Py_ssize_t rows_to_fold(Py_ssize_t width, Py_ssize_t rows) noexcept nogil:
    """How many narrow rows to treat as one, so that they fill whole vectors and hide the adder's latency."""
    cdef Py_ssize_t fold = 1
    while 2 * fold * width <= PANEL and 2 * fold * STREAMS <= rows:
        if fold * width % WIDEST == 0 and (fold * width >= 8 * WIDEST or fold * 64 > rows):
            break
        fold *= 2
    return fold


cdef inline void sum_across(
    Pass kind, const Job* job, Arrays a, Tile tile, double* first, double* second
) noexcept nogil:
    cdef Tables* room = <Tables*>own_room(job.workspace)
    cdef real* table = room.coefficients
    cdef double* total = room.total_sums
    cdef Band band = band_across(job, tile)
    cdef Py_ssize_t row, c, i, inner = job.tiling.inner
    cdef Py_ssize_t start = band.start, width = band.length, pitch = band.stride
    cdef Py_ssize_t fold = rows_to_fold(width, tile.rows) if width == pitch and job.mask == NULL else 1
    cdef Py_ssize_t share = tile.rows // (fold * runs_of(kind)) if job.mask == NULL else 0
    cdef ColumnSums sums = ColumnSums(&room.recent_sums[0], total, round_up(fold * width, LANES), 0)
    for row in range(2):
        memset(sums.recent + row * TABLE, 0, sums.columns * sizeof(real))
        memset(total + row * TABLE, 0, sums.columns * sizeof(double))
    spread(kind, job, tile, fold * width, table)

    band.stride, band.length = share * fold * pitch, fold * width
    for row in range(share):
        band.start = start + row * fold * pitch
        sum_across_band(kind, runs_of(kind), a, band, table, &sums)
    row = share * fold * runs_of(kind)
    while row < tile.rows:
        if job.mask == NULL or job.mask[tile.row + row]:
            band.start, band.length = start + row * pitch, min(fold, tile.rows - row) * width
            sum_across_band(kind, 1, a, band, table, &sums)
        elif a.dresidual != NULL:
            memset(a.dresidual + start + row * pitch, 0, width * sizeof(element))
        row += fold
    flush(&sums)

    for row in range(fold):
        for i in range(inner):
            for c in range(tile.channels):
                first[tile.channel + c] += total[row * width + c * inner + i]
                second[tile.channel + c] += total[TABLE + row * width + c * inner + i]


cdef inline void sum_tile(Pass kind, const Job* job, Arrays a, Tile tile) noexcept nogil:
    cdef double* first = job.partial_sums + tile.chunk * 2 * job.tiling.channels
    cdef double* second = first + job.tiling.channels
    memset(first + tile.channel, 0, tile.channels * sizeof(double))
    memset(second + tile.channel, 0, tile.channels * sizeof(double))
    if job.tiling.across:
        sum_across(kind, job, a, tile, first, second)
    else:
        sum_along(kind, job, a, tile, first, second)


cdef void sum_tiles(void* argument, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const TileRun* run = <TileRun*>argument
    cdef Arrays a = run.job.arrays
    cdef Py_ssize_t index
    cdef Tile tile
    for index in range(run.first_tile + start, run.first_tile + stop):
        tile = tile_at(&run.job.tiling, index)
        if run.kind == MOMENTS:
            sum_tile(MOMENTS, run.job, a, tile)
        elif a.residual != NULL or a.ceiling != 0:
            sum_tile(GRADIENT_SUMS, run.job, a, tile)
        elif a.relu:
            sum_tile(GRADIENT_SUMS, run.job, without_residual(a, True), tile)
        else:
            sum_tile(GRADIENT_SUMS, run.job, without_residual(a, False), tile)
