# The gradient of a bias: each grain's sum of its pixels.

cdef enum:
    PIXELS_IN_A_RUN = 16  # summed in registers
    RUNS_IN_A_SUBTOTAL = 64  # so that no chain of additions grows long, and with it the rounding error


cdef struct BiasGradient:
    Pictures dy
    const Py_ssize_t* edges  # among the pixels
    Matrix table
    Rooms rooms


cdef inline void add_pixels(
    Py_ssize_t n, const real** pixels, Py_ssize_t channel, Py_ssize_t bytes_ahead, real* sums
) noexcept nogil:
    cdef vec total = splat(0)
    cdef int pixel
    for pixel in range(PIXELS_IN_A_RUN):
        prefetch(pixels[pixel] + channel, bytes_ahead)
        total = total + load_real(pixels[pixel] + channel, n)
    add_to(sums + channel, total, n)


cdef void sum_pixels(const BiasGradient* g, Span span, real* sums) noexcept nogil:
    cdef Place place = place_at(span.first, g.dy.height, g.dy.width)
    cdef Py_ssize_t done, channel, whole = g.dy.channels // LANES * LANES
    cdef Py_ssize_t bytes_ahead = PIXELS_IN_A_RUN * g.dy.pixel_step * sizeof(real)
    cdef const real* pixels[PIXELS_IN_A_RUN]
    cdef int pixel
    if g.dy.channels > 256:  # long rows are followed along, and short ones are fetched a run ahead
        bytes_ahead = 256
    memset(sums, 0, g.dy.channels * sizeof(real))
    for done from 0 <= done < span.count by PIXELS_IN_A_RUN:
        for pixel in range(PIXELS_IN_A_RUN):
            pixels[pixel] = pixel_at(&g.dy, place) if done + pixel < span.count else g.rooms.zeros
            move_on(&place, g.dy.height, g.dy.width)
        for channel from 0 <= channel < whole by LANES:
            add_pixels(LANES, pixels, channel, bytes_ahead, sums)
        if whole < g.dy.channels:
            add_pixels(g.dy.channels - whole, pixels, whole, bytes_ahead, sums)


cdef void sum_grains(void* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const BiasGradient* g = <BiasGradient*>job
    cdef real* subtotal = room_of_thread(g.rooms)
    cdef real* total
    cdef Py_ssize_t grain, channel
    cdef Span span
    for grain in range(start, stop):
        total = g.table.values + grain * g.table.pitch
        span = span_from(g.edges[grain], PIXELS_IN_A_RUN * RUNS_IN_A_SUBTOTAL, g.edges[grain + 1])
        while span.count > 0:
            sum_pixels(g, span, subtotal)
            for channel in range(g.dy.channels):
                total[channel] += subtotal[channel]
            span = span_from(span.first + span.count, span.count, g.edges[grain + 1])


def bias_gradients(
    cnp.ndarray dy not None, cnp.ndarray table not None, cnp.ndarray edges not None, int threads
):
    cdef BiasGradient g
    g.dy, g.edges = pictures_of(dy), <Py_ssize_t*>address(edges)
    g.table = Matrix(<real*>address(table), step_of(table, 0))
    threads = useful_threads(threads, cnp.PyArray_SIZE(dy) // 2)
    g.rooms = reserve_rooms(threads, g.dy.channels, g.dy.channels)
    with nogil:
        share_out(sum_grains, &g, table.shape[0], threads)
