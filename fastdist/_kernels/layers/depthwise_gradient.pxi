# The gradient of depthwise weights: each grain's sum, band by band of each of its pictures.

cdef enum:
    BAND_PIXELS = 48  # GROUP vectors of each stay in the L1 cache for all the taps
    LONGEST_BAND = 256  # a longer line is cut, or its sum's rounding error would grow with it


cdef struct DepthwiseGradient:
    Pictures x, dy
    Window window
    const Py_ssize_t* edges
    Matrix table  # a row of (taps, channels) for each grain
    Py_ssize_t channel_parts
    Rooms rooms


cdef inline Span outputs_inside(
    Span outputs, Py_ssize_t stride, Py_ssize_t offset, Py_ssize_t extent
) noexcept nogil:
    """Return those of the outputs for which 0 <= output * stride + offset < extent."""
    cdef Py_ssize_t first = outputs.first, stop = outputs.first + outputs.count
    while first < stop and first * stride + offset < 0:
        first += 1
    while first < stop and (stop - 1) * stride + offset >= extent:
        stop -= 1
    return Span(first, stop - first)


cdef struct Band:
    Py_ssize_t picture
    Span lines, columns


cdef struct Patch:
    # The outputs of a band whose input under one tap lies inside the picture.
    const real* x
    const real* dy
    Py_ssize_t height, width


cdef inline void add_patches(
    int vectors, Py_ssize_t n, const DepthwiseGradient* d, const Patch* patches,
    Py_ssize_t channel, real* totals, Stream* ahead,
) noexcept nogil:
    cdef Py_ssize_t tap, line, x_step = d.window.stride_right * d.x.pixel_step
    cdef vec sums[GROUP]
    cdef const real* x
    cdef const real* dy
    cdef int v
    for tap in range(d.window.count):
        fetch_some(&ahead[0])
        fetch_some(&ahead[1])
        for v in range(vectors):
            sums[v] = splat(0)
        for line in range(patches[tap].height):
            x = patches[tap].x + line * d.window.stride_down * d.x.line_step + channel
            dy = patches[tap].dy + line * d.dy.line_step + channel
            for _ in range(patches[tap].width):
                for v in range(vectors):
                    sums[v] = multiply_add(load_real(x + v * LANES, n), load_real(dy + v * LANES, n), sums[v])
                x, dy = x + x_step, dy + d.dy.pixel_step
        for v in range(vectors):
            add_to(totals + tap * d.x.channels + channel + v * LANES, sums[v], n)


cdef void add_band(const DepthwiseGradient* d, Band band, Span channels, real* totals) noexcept nogil:
    cdef Patch* patches = <Patch*>room_of_thread(d.rooms)
    cdef Py_ssize_t tap, channel = channels.first, stop = channels.first + channels.count
    cdef Py_ssize_t fetches = d.window.count * divide_up(d.x.channels, GROUP * LANES)
    cdef Py_ssize_t values = band.lines.count * band.columns.count * d.x.channels
    cdef Span down, across
    cdef Place first
    cdef Stream ahead[2]
    for tap in range(d.window.count):
        down = outputs_inside(band.lines, d.window.stride_down, d.window.taps[tap].down, d.x.height)
        across = outputs_inside(band.columns, d.window.stride_right, d.window.taps[tap].right, d.x.width)
        first = Place(band.picture, down.first, across.first)
        patches[tap] = Patch(
            pixel_at(&d.x, under_tap(&d.window, tap, first)), pixel_at(&d.dy, first), down.count, across.count
        )
    first = Place(band.picture, band.lines.first, band.columns.first + band.columns.count)
    if first.x == d.dy.width:
        first.y, first.x = first.y + band.lines.count, 0
    if d.channel_parts > 1:  # most of the next band is another thread's
        values = 0
    ahead[0] = stream_of(pixel_at(&d.dy, first), values, fetches)
    values *= d.window.stride_down * d.window.stride_right
    ahead[1] = stream_of(pixel_at(&d.x, under_tap(&d.window, d.window.count - 1, first)), values, fetches)
    while channel + GROUP * LANES <= stop:
        add_patches(GROUP, LANES, d, patches, channel, totals, ahead)
        channel += GROUP * LANES
    if channel + 2 * LANES <= stop:
        add_patches(2, LANES, d, patches, channel, totals, ahead)
        channel += 2 * LANES
    while channel < stop:
        add_patches(1, min(stop - channel, <Py_ssize_t>LANES), d, patches, channel, totals, ahead)
        channel += LANES


cdef void differentiate_grains(void* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const DepthwiseGradient* d = <DepthwiseGradient*>job
    cdef Py_ssize_t item, grain, picture, y, x
    cdef Py_ssize_t height = even_part(d.dy.height, divide_up(BAND_PIXELS, d.dy.width), 1)
    cdef Py_ssize_t width = even_part(d.dy.width, LONGEST_BAND, 1)
    cdef Span channels
    cdef Band band
    for item in range(start, stop):
        grain = item // d.channel_parts
        channels = share_of(d.x.channels, LINE, item % d.channel_parts, d.channel_parts)
        for picture in range(d.edges[grain], d.edges[grain + 1]):
            for y from 0 <= y < d.dy.height by height:
                for x from 0 <= x < d.dy.width by width:
                    band = Band(picture, span_from(y, height, d.dy.height), span_from(x, width, d.dy.width))
                    add_band(d, band, channels, d.table.values + grain * d.table.pitch)


def depthwise_gradients(
    cnp.ndarray x not None, cnp.ndarray dy not None, cnp.ndarray table not None, cnp.ndarray taps not None,
    stride, cnp.ndarray edges not None, int threads,
):
    cdef DepthwiseGradient d
    cdef Py_ssize_t grains = table.shape[0]
    d.x, d.dy, d.window = pictures_of(x), pictures_of(dy), window_of(taps, stride)
    d.edges, d.table = <Py_ssize_t*>address(edges), Matrix(<real*>address(table), step_of(table, 0))
    threads = useful_threads(threads, cnp.PyArray_SIZE(dy))
    d.channel_parts = min(divide_up(threads, grains), divide_up(d.x.channels, LINE))
    d.rooms = reserve_rooms(threads, d.window.count * sizeof(Patch) // sizeof(real), 0)
    with nogil:
        share_out(differentiate_grains, &d, grains * d.channel_parts, threads)
