# Depthwise convolutions. Each channel has a kernel of its own, so the vectors run along the channels.

cdef enum:
    BAND_PIXELS = 48  # of a weight's gradient at a time: GROUP vectors of each stay in the L1 cache


cdef struct Depthwise:
    Pictures x, y  # the latter is dy, for a weight's gradient
    Window window
    const real* weights  # (taps, channels)
    const real* bias
    const Py_ssize_t* edges
    Matrix table  # a row of (taps, channels) for each grain
    Py_ssize_t channel_parts
    Rooms rooms


cdef struct Term:
    # A tap that lies inside the picture: its pixel, from the window's corner, and its weights.
    Py_ssize_t offset
    const real* weights


cdef struct Terms:
    Term* terms
    Py_ssize_t count


cdef inline void sum_taps(
    int vectors, Py_ssize_t n, Terms inside, const real* corner, const real* bias, Py_ssize_t channel,
    real* output,
) noexcept nogil:
    cdef vec sums[GROUP]
    cdef vec value
    cdef const real* pixel = corner
    cdef const real* weights
    cdef Py_ssize_t term
    cdef int v
    for v in range(vectors):
        sums[v] = load_real(bias + channel + v * LANES, n)
    for term in range(inside.count):
        pixel, weights = corner + inside.terms[term].offset + channel, inside.terms[term].weights + channel
        for v in range(vectors):
            value = load_real(pixel + v * LANES, n)
            sums[v] = multiply_add(value, load_real(weights + v * LANES, n), sums[v])
    for v in range(vectors):
        if v * LANES % LINE == 0:
            prefetch(pixel + v * LANES, PREFETCH_BYTES)
            prefetch(output + channel + v * LANES, PREFETCH_BYTES)
        store_real(output + channel + v * LANES, sums[v], n)


cdef inline void find_terms(const Depthwise* d, Place place, Terms* inside) noexcept nogil:
    cdef const Tap* tap
    cdef Py_ssize_t index
    inside.count = 0
    for index in range(d.window.count):
        if is_inside(&d.x, under_tap(&d.window, index, place)):
            tap = d.window.taps + index
            inside.terms[inside.count] = Term(
                tap.down * d.x.line_step + tap.right * d.x.pixel_step, d.weights + tap.index * d.x.channels
            )
            inside.count += 1


cdef void convolve_lines(void* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const Depthwise* d = <Depthwise*>job
    cdef const real* bias = d.bias if d.bias != NULL else <const real*>d.rooms.zeros
    cdef Terms inside = Terms(<Term*>room_of_thread(d.rooms), 0)
    cdef Py_ssize_t line, tap, x, left, channel, leftmost = 0, rightmost = 0
    cdef Py_ssize_t channels = d.x.channels, stride = d.window.stride_right
    cdef const real* corner
    cdef real* output
    cdef Place place
    for tap in range(d.window.count):
        leftmost = min(leftmost, d.window.taps[tap].right)
        rightmost = max(rightmost, d.window.taps[tap].right)
    for line in range(start, stop):
        place = Place(line // d.y.height, line % d.y.height, 0)
        corner = pixel_at(&d.x, Place(place.picture, place.y * d.window.stride_down, 0))
        output = pixel_at(&d.y, place)
        for x in range(d.y.width):
            left = x * stride
            if left - stride + leftmost < 0 or left + rightmost >= d.x.width:  # else the last pixel's hold
                find_terms(d, Place(place.picture, place.y, x), &inside)
            channel = 0
            while channel + GROUP * LANES <= channels:
                sum_taps(GROUP, LANES, inside, corner, bias, channel, output)
                channel += GROUP * LANES
            if channel + 2 * LANES <= channels:
                sum_taps(2, LANES, inside, corner, bias, channel, output)
                channel += 2 * LANES
            if channel + LANES <= channels:
                sum_taps(1, LANES, inside, corner, bias, channel, output)
                channel += LANES
            if channel < channels:
                sum_taps(1, channels - channel, inside, corner, bias, channel, output)
            corner, output = corner + stride * d.x.pixel_step, output + d.y.pixel_step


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


cdef struct Patch:
    # The outputs of a band whose input under one tap lies inside the picture.
    const real* x
    const real* dy
    Py_ssize_t height, width


cdef inline void add_patches(
    int vectors, Py_ssize_t n, const Depthwise* d, const Patch* patches, Py_ssize_t channel, real* totals,
    Stream* ahead,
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
            dy = patches[tap].dy + line * d.y.line_step + channel
            for _ in range(patches[tap].width):
                for v in range(vectors):
                    sums[v] = multiply_add(load_real(x + v * LANES, n), load_real(dy + v * LANES, n), sums[v])
                x, dy = x + x_step, dy + d.y.pixel_step
        for v in range(vectors):
            deliver(totals + tap * d.x.channels + channel + v * LANES, sums[v], n, True)


cdef void add_band(
    const Depthwise* d, Py_ssize_t picture, Span lines, Span channels, real* totals
) noexcept nogil:
    cdef Patch* patches = <Patch*>room_of_thread(d.rooms)
    cdef Py_ssize_t tap, channel = channels.first, stop = channels.first + channels.count
    cdef Py_ssize_t fetches = d.window.count * divide_up(d.x.channels, GROUP * LANES)
    cdef Span down, across
    cdef Place first
    cdef Stream ahead[2]
    for tap in range(d.window.count):
        down = outputs_inside(lines, d.window.stride_down, d.window.taps[tap].down, d.x.height)
        across = outputs_inside(
            Span(0, d.y.width), d.window.stride_right, d.window.taps[tap].right, d.x.width
        )
        first = Place(picture, down.first, across.first)
        patches[tap] = Patch(
            pixel_at(&d.x, under_tap(&d.window, tap, first)), pixel_at(&d.y, first), down.count, across.count
        )
    first = Place(picture, lines.first + lines.count, 0)
    if d.channel_parts > 1:
        ahead[0] = ahead[1] = Stream(totals, 0)
    else:
        ahead[0] = stream_of(pixel_at(&d.y, first), lines.count * d.y.width * d.y.channels, fetches)
        ahead[1] = stream_of(
            pixel_at(&d.x, under_tap(&d.window, d.window.count - 1, first)),
            lines.count * d.window.stride_down * d.x.width * d.x.channels,
            fetches,
        )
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
    cdef const Depthwise* d = <Depthwise*>job
    cdef Py_ssize_t item, grain, picture, band = even_part(d.y.height, divide_up(BAND_PIXELS, d.y.width), 1)
    cdef Span channels, lines
    for item in range(start, stop):
        grain = item // d.channel_parts
        channels = share_of(d.x.channels, LINE, item % d.channel_parts, d.channel_parts)
        for picture in range(d.edges[grain], d.edges[grain + 1]):
            lines = span_from(0, band, d.y.height)
            while lines.count > 0:
                add_band(d, picture, lines, channels, d.table.values + grain * d.table.pitch)
                lines = span_from(lines.first + band, band, d.y.height)


def depthwise(
    cnp.ndarray x not None, cnp.ndarray weights not None, cnp.ndarray bias, cnp.ndarray y not None,
    cnp.ndarray taps not None, stride, int threads,
):
    cdef Depthwise d
    d.x, d.y, d.window = pictures_of(x), pictures_of(y), window_of(taps, stride)
    d.weights, d.bias = <real*>address(weights), <real*>address(bias)
    threads = useful_threads(threads, cnp.PyArray_SIZE(y))
    d.rooms = reserve_rooms(threads, d.window.count * sizeof(Term) // sizeof(real), d.x.channels)
    with nogil:
        share_out(convolve_lines, &d, d.y.count * d.y.height, threads)


def depthwise_gradients(
    cnp.ndarray x not None, cnp.ndarray dy not None, cnp.ndarray table not None, cnp.ndarray taps not None,
    stride, cnp.ndarray edges not None, int threads,
):
    cdef Depthwise d
    cdef Py_ssize_t grains = table.shape[0]
    d.x, d.y, d.window = pictures_of(x), pictures_of(dy), window_of(taps, stride)
    d.edges, d.table = <Py_ssize_t*>address(edges), Matrix(<real*>address(table), step_of(table, 0))
    threads = useful_threads(threads, cnp.PyArray_SIZE(dy))
    d.channel_parts = min(divide_up(threads, grains), divide_up(d.x.channels, LINE))
    d.rooms = reserve_rooms(threads, d.window.count * sizeof(Patch) // sizeof(real), 0)
    with nogil:
        share_out(differentiate_grains, &d, grains * d.channel_parts, threads)
