# How an (outer, channels, inner) array is cut into tiles. The shape alone decides, never the number of
# threads, so sums are always taken in the same order.

cdef enum:
    STREAMS = 4  # rows walked side by side: one core needs several streams to saturate memory
    PANEL = 1024  # columns whose coefficients and sums fit in the L1 cache
    WHOLE_ROW = 4096  # columns that a tall matrix keeps together, as it is then one run of memory
    BLOCK_BYTES = 524288  # of x: small enough to be in the cache still for the second pass
    RUN_BYTES = 8192  # of a block's piece of a row: the CPU's prefetcher starts afresh with each
    CHUNK_ELEMENTS = 131072
    MAX_CHUNKS = 128


cdef struct Tiling:
    Py_ssize_t outer, channels, inner
    bint across  # vectors run across the channels; otherwise along one channel
    Py_ssize_t blocks, block_channels  # blocks have no channel in common
    Py_ssize_t chunks, chunk_rows  # a block's chunks each give a partial sum
    Py_ssize_t segments, segment_length  # a few long rows are also cut along their length


cdef struct Tile:
    Py_ssize_t chunk, row, rows, channel, channels, offset, length


cdef Tiling plan_tiles(Py_ssize_t outer, Py_ssize_t channels, Py_ssize_t inner, bint masked) noexcept nogil:
    """All three sizes are positive."""
    cdef Tiling t
    cdef Py_ssize_t wanted, row_chunks, item = sizeof(element)
    t.outer, t.channels, t.inner = outer, channels, inner
    t.across = inner == 1 or (inner < 32 and outer >= 32 and not masked)
    if t.across and channels * inner <= WHOLE_ROW and outer >= 128:  # with fewer, threads need blocks
        t.block_channels = channels
    elif t.across:
        t.block_channels = PANEL // inner
    else:
        # A power of two, so that the usual numbers of channels give each thread the same work.
        t.block_channels = 1
        while t.block_channels * inner * item < max(<Py_ssize_t>RUN_BYTES, BLOCK_BYTES // 2 // outer):
            t.block_channels *= 2
        if t.block_channels >= channels and channels * inner * item >= RUN_BYTES // 2:
            t.block_channels = divide_up(channels, 2)  # so that two threads have work
    t.block_channels = min(t.block_channels, channels)
    t.blocks = divide_up(channels, t.block_channels)

    wanted = max(1, min(outer * t.block_channels * inner // CHUNK_ELEMENTS, <Py_ssize_t>MAX_CHUNKS))
    t.chunk_rows = round_up(divide_up(outer, wanted), STREAMS * LINE if t.across else STREAMS)
    row_chunks = divide_up(outer, t.chunk_rows)
    t.segment_length = inner if t.across else round_up(divide_up(inner, max(1, wanted // row_chunks)), 64)
    t.segments = divide_up(inner, t.segment_length)
    t.chunks = row_chunks * t.segments
    return t


cdef inline Tile tile_at(const Tiling* t, Py_ssize_t index) noexcept nogil:
    cdef Tile tile
    tile.chunk = index % t.chunks
    tile.channel = index // t.chunks * t.block_channels
    tile.channels = min(t.block_channels, t.channels - tile.channel)
    tile.row = tile.chunk // t.segments * t.chunk_rows
    tile.rows = min(t.chunk_rows, t.outer - tile.row)
    tile.offset = tile.chunk % t.segments * t.segment_length
    tile.length = min(t.segment_length, t.inner - tile.offset)
    return tile
