# Weights are read where they lie, and packed a block at a time while they are used. So nothing that is packed
# outlives a call.


cdef struct Weights:
    # The columns are the result's channels. In an input's gradient, they are the layer's inputs.
    const real* values
    Py_ssize_t columns, taps, channels
    Py_ssize_t column_step, tap_step, channel_step


cdef struct Span:
    Py_ssize_t first, count


cdef struct Block:
    Span columns, channels


cdef struct Cuts:
    # Some columns of the weights, with all their channels, in blocks of a width and a depth.
    Span columns
    Py_ssize_t channels, width, depth


cdef Weights weights_of(cnp.ndarray array) noexcept:
    # NumPy may give an axis of length 1 any stride.
    return Weights(
        <real*>address(array), array.shape[0], array.shape[1], array.shape[2],
        step_of(array, 0) if array.shape[0] > 1 else 1,
        step_of(array, 1),
        step_of(array, 2) if array.shape[2] > 1 else 1,
    )


cdef inline Span span_from(Py_ssize_t first, Py_ssize_t most, Py_ssize_t stop) noexcept nogil:
    return Span(first, min(most, stop - first))


cdef inline Span share_of(
    Py_ssize_t total, Py_ssize_t unit, Py_ssize_t part, Py_ssize_t parts
) noexcept nogil:
    """Return one of `parts` nearly equal spans, which start at multiples of `unit`."""
    cdef Py_ssize_t units = divide_up(total, unit)
    cdef Py_ssize_t first = units * part // parts * unit
    return Span(first, min(units * (part + 1) // parts * unit, total) - first)


cdef inline Block first_block(Cuts cuts) noexcept nogil:
    cdef Span columns = Span(cuts.columns.first, min(cuts.width, cuts.columns.count))
    return Block(columns, span_from(0, cuts.depth, cuts.channels))


cdef inline Block block_after(Block block, Cuts cuts) noexcept nogil:
    """Go through the channels, and then on to the next columns. After the last block there are no columns."""
    cdef Py_ssize_t channel = block.channels.first + cuts.depth, end = cuts.columns.first + cuts.columns.count
    if channel >= cuts.channels:
        channel, block.columns = 0, span_from(block.columns.first + cuts.width, cuts.width, end)
    return Block(block.columns, span_from(channel, cuts.depth, cuts.channels))


cdef inline const real* weight_at(
    const Weights* w, Py_ssize_t column, Py_ssize_t tap, Py_ssize_t channel
) noexcept nogil:
    return w.values + column * w.column_step + tap * w.tap_step + channel * w.channel_step


cdef void pack_tap(const Weights* w, Py_ssize_t tap, Span columns, Span channels, real* panel) noexcept nogil:
    """Write a row of whole vectors for each channel. Either the columns or the channels must be adjacent."""
    cdef Py_ssize_t channel, column, pitch = round_up(columns.count, LANES)
    cdef const real* source = weight_at(w, columns.first, tap, channels.first)
    if pitch != columns.count:
        memset(panel, 0, channels.count * pitch * sizeof(real))
    if w.column_step != 1:
        transpose_block(source, w.column_step, panel, pitch, columns.count, channels.count)
        return
    for channel in range(channels.count):
        for column from 0 <= column < columns.count by LINE:
            prefetch(source + column, 16 * w.channel_step * sizeof(real))
        copy_values(panel + channel * pitch, source, columns.count)
        source += w.channel_step


cdef void pack_adjacent_taps(const Weights* w, Span columns, Span channels, real* panel) noexcept nogil:
    """Do as `pack_tap` does for each of the nine taps in turn. The columns are whole vectors."""
    cdef Py_ssize_t channel
    for channel in range(channels.count):
        transpose_block(
            weight_at(w, columns.first, 0, channels.first + channel), w.column_step,
            panel + channel * columns.count, channels.count * columns.count,
            columns.count, 9,
        )


cdef void fetch_weights(const Weights* w, Block block, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    """Prefetch one part of a block, in the order of its memory."""
    cdef Span columns = block.columns, channels = block.channels
    if columns.count <= 0:
        return
    cdef const real* first = weight_at(w, columns.first, 0, channels.first)
    cdef Py_ssize_t rows = columns.count, row_step = w.column_step, length = channels.count * w.channel_step
    if w.column_step < w.channel_step:
        rows, row_step, length = channels.count, w.channel_step, columns.count * w.column_step
    cdef Py_ssize_t row, tap, at
    for row in range(rows * part // parts, rows * (part + 1) // parts):
        for tap in range(1 if w.tap_step == 1 else w.taps):
            for at from 0 <= at < length by LINE:
                prefetch_far(first + row * row_step + tap * w.tap_step + at)


cdef int parts_of_columns(
    int threads, Py_ssize_t rows, Py_ssize_t columns, double cost_of_weights, double cost_of_rows
) noexcept nogil:
    """Return among how many of the threads the columns are shared. The rows are shared among the rest.

    Threads that share rows each prepare the same weights, at the cost of multiplying so many rows. Those that
    share columns each prepare the same rows, at the cost of so many columns.
    """
    cdef int parts, best = 1
    cdef double cost, least = 0
    for parts in range(1, threads + 1):
        if threads % parts == 0:
            cost = round_up(divide_up(rows, threads // parts), 2) + cost_of_weights
            cost *= min(round_up(divide_up(columns, parts), PANEL), columns) + cost_of_rows
            if parts == 1 or cost < least:
                best, least = parts, cost
    return best
