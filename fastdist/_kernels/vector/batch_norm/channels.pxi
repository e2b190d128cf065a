# Batch norm between the passes: the per-channel arithmetic, in float64, and the order of the work.

from libc.math cimport NAN, fabs, isfinite, sqrt

cdef enum:
    SAMPLES = 8
    SHORT_PREFETCH_BYTES = 1024  # any further would mostly lie past a small plane


cdef extern from *:
    """
    #include <unistd.h>
    #ifdef _SC_LEVEL3_CACHE_SIZE
    #define last_cache_bytes() sysconf(_SC_LEVEL3_CACHE_SIZE)
    #else
    #define last_cache_bytes() 0
    #endif
    """
    long last_cache_bytes()

# An output of a quarter of the cache no longer stays there beside its inputs. A server's cache is shared
# among so many cores that more than 32 MiB is of no use to one.
cdef Py_ssize_t STREAM_BYTES = min(last_cache_bytes() if last_cache_bytes() > 0 else 32 << 20, 32 << 20) // 4
cdef bint FOLLOWS_LONG_RUNS = follows_long_runs()


cdef struct Problem:
    Job job
    bint backward
    bint sum  # measure `statistics`, or in backward `gradient_sums`; otherwise they are given
    bint write
    bint has_coefficients  # forward's are in the scratch memory already
    const double* gamma  # optional
    const double* beta  # optional
    double epsilon
    double* statistics  # (3, channels): mean, variance, count
    double* gradient_sums  # (2, channels): dgamma, dbeta
    Py_ssize_t count
    Py_ssize_t samples[SAMPLES]  # offsets of a few values of channel 0, spread over the batch


cdef struct Span:
    Py_ssize_t first_block, blocks, channel, stop
    int threads


cdef void choose_samples(Problem* p) noexcept nogil:
    cdef const Tiling* t = &p.job.tiling
    cdef const uint8_t* mask = p.job.mask
    cdef Py_ssize_t i, at, count = t.outer * t.inner, positions = count
    if mask != NULL:
        count = 0
        for at in range(positions):
            count += mask[at] != 0
    p.count = count
    for i in range(SAMPLES):
        # Golden-ratio steps: even ones would land on the same pixel of every image.
        at = <Py_ssize_t>((i + 1) * 618 % 1000 * 0.001 * positions)
        while mask != NULL and count > 0 and not mask[at]:
            at = at + 1 if at + 1 < positions else 0
        p.samples[i] = at // t.inner * t.channels * t.inner + at % t.inner


cdef void guess_centers(Problem* p, Span span) noexcept nogil:
    cdef real* center = p.job.coefficients + CENTER * p.job.tiling.channels
    cdef const element* x = p.job.arrays.x
    cdef Py_ssize_t i, n, c = span.channel, inner = p.job.tiling.inner
    cdef vec first, total
    while c < span.stop:
        n = min(<Py_ssize_t>LANES, span.stop - c) if inner == 1 else 1
        # Differences, so that a constant channel gets exactly its value.
        first, total = load(x + p.samples[0] + c * inner, n), splat(0)
        for i in range(1, SAMPLES):
            total = total + (load(x + p.samples[i] + c * inner, n) - first)
        store_real(center + c, first + total * splat(1.0 / SAMPLES), n)
        c += n
    for c in range(span.channel, span.stop):
        if not isfinite(center[c]) or p.count == 0:
            center[c] = 0


cdef void sum_span(Pass kind, Problem* p, Span span) noexcept nogil:
    """Leaves the totals in the first chunk's partial sums."""
    cdef const Tiling* t = &p.job.tiling
    cdef TileRun run = TileRun(&p.job, kind, span.first_block * t.chunks)
    cdef double* sums = p.job.partial_sums
    cdef Py_ssize_t row, c
    share_out(sum_tiles, &run, span.blocks * t.chunks, span.threads)
    for row in range(2, 2 * t.chunks):
        for c in range(span.channel, span.stop):
            sums[row % 2 * t.channels + c] += sums[row * t.channels + c]


cdef inline double least_safe_product() noexcept nogil:
    return 1e-30 if sizeof(real) == 4 else 1e-290


cdef double sum_products_in_float64(Pass kind, const Problem* p, Py_ssize_t c) noexcept nogil:
    """A channel's second sum again, slowly and in float64. It is NaN if that underflows too."""
    cdef const Tiling* t = &p.job.tiling
    cdef Coefficients k = of_channel(kind, &p.job, c)
    cdef double product, total = 0, largest = 0
    cdef bint any_product = False
    cdef real first, second
    cdef Py_ssize_t row, i
    cdef Pair pair
    for row in range(t.outer):
        for i in range(t.inner):
            if p.job.mask == NULL or p.job.mask[row * t.inner + i]:
                pair = evaluate(kind, p.job.arrays, k, (row * t.channels + c) * t.inner + i, 1)
                store_real(&first, pair.first, 1)
                store_real(&second, pair.second, 1)
                product = first
                product *= second
                total, largest = total + product, max(largest, fabs(product))
                any_product |= first != 0 and second != 0
    return NAN if any_product and largest < 1e-300 else total


cdef void mend_overflows(Pass kind, const Problem* p, Span span, double* sums) noexcept nogil:
    """Sum again the channels in which only the products have overflowed, as those of float32 near 1e25 do."""
    cdef Py_ssize_t c, channels = p.job.tiling.channels
    for c in range(span.channel, span.stop):
        if isfinite(sums[c]) and not isfinite(sums[channels + c]):
            sums[channels + c] = sum_products_in_float64(kind, p, c)


cdef bint take_moments(Problem* p, Span span) noexcept nogil:
    """One pass of sums of d and d², where d = x - center. Returns whether every center was close enough.

    mean(d²) - mean(d)² is safe only while the center is within a few deviations of the mean. Where the
    result shows that it was not, the center moves to the mean just found, for a second pass.
    """
    cdef Py_ssize_t c, channels = p.job.tiling.channels
    cdef real* center = p.job.coefficients + CENTER * channels
    cdef double* sums = p.job.partial_sums
    cdef double* statistics = p.statistics
    cdef double miss, variance, count = p.count, share = 1 / max(count, 1.0)
    cdef int misses = 0
    cdef bint far
    sum_span(MOMENTS, p, span)
    mend_overflows(MOMENTS, p, span, sums)
    if p.epsilon < least_safe_product():  # any other hides what underflow loses
        for c in range(span.channel, span.stop):
            if max(sums[channels + c] * share, 1e-16 * center[c] * center[c]) < least_safe_product():
                sums[channels + c] = sum_products_in_float64(MOMENTS, p, c)
    for c in range(span.channel, span.stop):
        miss = sums[c] * share
        variance = sums[channels + c] * share - miss * miss
        variance += variance - variance  # NaN if it has overflowed: infinity would quietly give y = beta
        far = miss * miss > 4 * variance
        statistics[c] = center[c] + miss
        statistics[channels + c] = 0 if variance < 0 else variance
        statistics[2 * channels + c] = count
        center[c] = <real>statistics[c] if far else center[c]
        misses |= far
    return not misses


cdef void set_forward_coefficients(Problem* p, Span span, double* inverse_deviation) noexcept nogil:
    cdef Py_ssize_t c, channels = p.job.tiling.channels
    cdef real* k = p.job.coefficients
    cdef const double* statistics = p.statistics
    cdef const double* gamma = p.gamma
    cdef const double* beta = p.beta
    cdef double scale, padded, epsilon = p.epsilon
    cdef real center
    for c in range(span.channel, span.stop):
        padded = statistics[channels + c] + epsilon
        # A constant channel has nothing to scale, even without an epsilon.
        inverse_deviation[c] = 0 if padded == 0 else 1 / sqrt(padded)
    for c in range(span.channel, span.stop):
        scale = inverse_deviation[c] * (1 if gamma == NULL else gamma[c])
        center = <real>statistics[c]
        k[CENTER * channels + c] = center
        k[SCALE * channels + c] = <real>scale
        # What rounding the mean left over goes into the shift.
        k[SHIFT * channels + c] = <real>((0 if beta == NULL else beta[c]) - (statistics[c] - center) * scale)


cdef void take_gradient_sums(Problem* p, Span span, const double* inverse_deviation) noexcept nogil:
    cdef Py_ssize_t c, channels = p.job.tiling.channels
    cdef const real* center = p.job.coefficients + CENTER * channels
    cdef double* sums = p.job.partial_sums
    sum_span(GRADIENT_SUMS, p, span)
    mend_overflows(GRADIENT_SUMS, p, span, sums)
    if p.epsilon < 1e-8:
        for c in range(span.channel, span.stop):
            if inverse_deviation[c] > 1e4 and fabs(sums[channels + c]) < least_safe_product():
                sums[channels + c] = sum_products_in_float64(GRADIENT_SUMS, p, c)
    for c in range(span.channel, span.stop):
        p.gradient_sums[c] = (
            sums[channels + c] - (p.statistics[c] - center[c]) * sums[c]
        ) * inverse_deviation[c]
        p.gradient_sums[channels + c] = sums[c]


cdef void set_backward_coefficients(Problem* p, Span span, const double* inverse_deviation) noexcept nogil:
    cdef Py_ssize_t c, channels = p.job.tiling.channels
    cdef real* k = p.job.coefficients
    cdef double slope, count = p.statistics[2 * channels + span.channel]
    # Given statistics have a count of zero: they do not depend on x.
    cdef double share = 1 / count if count > 0 else 0
    for c in range(span.channel, span.stop):
        slope = -share * inverse_deviation[c] * p.gradient_sums[c] if count > 0 else 0
        k[SLOPE * channels + c] = <real>slope
        k[OFFSET * channels + c] = <real>(
            -share * p.gradient_sums[channels + c] - slope * (p.statistics[c] - k[CENTER * channels + c])
            if count > 0 else 0
        )


cdef void solve_span(Problem* p, Py_ssize_t first_block, Py_ssize_t blocks, int threads) noexcept nogil:
    cdef const Tiling* t = &p.job.tiling
    cdef Py_ssize_t stop = min((first_block + blocks) * t.block_channels, t.channels)
    cdef Span span = Span(first_block, blocks, first_block * t.block_channels, stop, threads)
    cdef Job writing = p.job
    cdef TileRun run = TileRun(&writing, INPUT_GRADIENT if p.backward else NORMALIZE, first_block * t.chunks)
    cdef double* inverse_deviation = p.job.partial_sums - t.channels
    if p.sum and not p.backward:
        guess_centers(p, span)
        if not take_moments(p, span):
            take_moments(p, span)
    if (p.write or p.backward) and not p.has_coefficients:
        set_forward_coefficients(p, span, inverse_deviation)
    if p.sum and p.backward:
        take_gradient_sums(p, span, inverse_deviation)
        if writing.arrays.dresidual != NULL:
            # That pass has stored it: dy behind the ReLU, which is all that the next one needs.
            writing.arrays = without_residual(writing.arrays, False)
            writing.arrays.dy = p.job.arrays.dresidual
    if p.write:
        if p.backward:
            set_backward_coefficients(p, span, inverse_deviation)
        share_out(write_tiles, &run, blocks * t.chunks, threads)


cdef void solve_blocks(void* problem, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t block
    for block in range(start, stop):
        solve_span(<Problem*>problem, block, 1, 1)


cdef inline size_t coefficient_bytes(const Tiling* t) noexcept nogil:
    return round_up(t.channels * COEFFICIENTS * sizeof(real), 64)


cdef size_t scratch_bytes(const Tiling* t) noexcept nogil:
    """The coefficients, the inverse deviations and the partial sums."""
    return coefficient_bytes(t) + round_up(t.channels * (2 * t.chunks + 1) * sizeof(double), 64)


cdef bint worth_streaming(const Problem* p, Py_ssize_t size, int threads) noexcept nogil:
    cdef const Arrays* a = &p.job.arrays
    cdef int arrays = 2 + p.backward + (a.residual != NULL)
    if size < STREAM_BYTES or a.out == a.x or a.out == a.dy:
        return False
    # Threads multiply the cache's speed but not the memory's, so they stay with the cache for longer.
    return threads == 1 or arrays * size > 3 * STREAM_BYTES


cdef Py_ssize_t prefetch_distance(const Job* job) noexcept nogil:
    if not job.tiling.across and job.tiling.inner * sizeof(element) < RUN_BYTES:
        return SHORT_PREFETCH_BYTES
    return 0 if FOLLOWS_LONG_RUNS and not (job.tiling.across and job.stream) else PREFETCH_BYTES


cdef void solve(Problem* p, void* scratch, int threads) noexcept nogil:
    """Finish one block before starting the next, where possible, so that x comes from memory only once."""
    cdef const Tiling* t = &p.job.tiling
    cdef Py_ssize_t block, elements = t.outer * t.channels * t.inner
    p.job.coefficients = <real*>scratch
    p.job.partial_sums = <double*>(<char*>scratch + coefficient_bytes(t)) + t.channels
    p.job.stream = worth_streaming(p, elements * sizeof(element), threads)
    p.job.ahead = prefetch_distance(&p.job)
    if p.sum and not p.backward:
        choose_samples(p)

    threads = useful_threads(threads, elements)
    if t.channels % (threads * t.block_channels) == 0 or threads == 1 or t.blocks >= 8 * threads:
        share_out(solve_blocks, p, t.blocks, threads)
    elif t.chunks >= 4 * threads:
        for block in range(t.blocks):
            solve_span(p, block, 1, threads)
    else:
        solve_span(p, 0, t.blocks, threads)
