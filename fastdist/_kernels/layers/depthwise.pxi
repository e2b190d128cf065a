# Depthwise convolutions. Each channel has a kernel of its own, so the vectors run along the channels.

from cpython.mem cimport PyMem_Free, PyMem_Malloc

cdef enum:
    MOST_SUMS = 8  # in registers at once: some neighbouring pixels, times some vectors of channels


cdef struct Phase:
    # Some of the outputs, and the window that gives them. The gradient of a strided input has several.
    Pictures y
    Window window


cdef struct Depthwise:
    Pictures x
    const Phase* phases
    Py_ssize_t phase_count
    const real* weights  # (taps, channels)
    const real* bias
    Rooms rooms


cdef struct Term:
    # A tap that lies inside the picture: its pixel, from the output's place in x, and its weights.
    Py_ssize_t offset
    const real* weights


cdef struct Cursor:
    # A place in a line of outputs, with the terms that hold there.
    const real* x
    real* y
    Py_ssize_t x_step, y_step, y_line_step
    const real* bias
    Term* terms
    Py_ssize_t term_count


cdef inline void sum_taps(
    int pixels, int vectors, Py_ssize_t n, const Cursor* at, Py_ssize_t channel
) noexcept nogil:
    cdef vec sums[MOST_SUMS]
    cdef vec value
    cdef const real* inputs
    cdef const real* weights
    cdef real* output
    cdef real* first_output = at.y + channel
    cdef Py_ssize_t term, y_step = at.y_step, bytes_ahead = at.y_line_step * sizeof(real)
    cdef int i
    for i in range(pixels * vectors):
        sums[i] = load_real(at.bias + channel + i % vectors * LANES, n)
    for term in range(at.term_count):
        inputs, weights = at.x + at.terms[term].offset + channel, at.terms[term].weights + channel
        for i in range(pixels * vectors):
            value = load_real(inputs + i // vectors * at.x_step + i % vectors * LANES, n)
            sums[i] = multiply_add(value, load_real(weights + i % vectors * LANES, n), sums[i])
    for i in range(pixels * vectors):
        output = first_output + i // vectors * y_step + i % vectors * LANES
        if i % vectors * LANES % LINE == 0:
            prefetch_far(<const void*>(<size_t>output + bytes_ahead))
        store_real(output, sums[i], n)


cdef inline void convolve_pixels(int pixels, Cursor* at, Py_ssize_t channels) noexcept nogil:
    """Neighbours share the loads of their weights, which are what limits this kernel."""
    cdef int vectors = min(MOST_SUMS // pixels, <int>GROUP)
    cdef Py_ssize_t channel = 0
    while channel + vectors * LANES <= channels:
        sum_taps(pixels, vectors, LANES, at, channel)
        channel += vectors * LANES
    if vectors > 2 and channel + 2 * LANES <= channels:
        sum_taps(pixels, 2, LANES, at, channel)
        channel += 2 * LANES
    if channel + LANES <= channels:
        sum_taps(pixels, 1, LANES, at, channel)
        channel += LANES
    if channel < channels:
        sum_taps(pixels, 1, channels - channel, at, channel)
    at.x, at.y = at.x + pixels * at.x_step, at.y + pixels * at.y_step


cdef inline void find_terms(const Depthwise* d, const Window* window, Place place, Cursor* at) noexcept nogil:
    cdef const Tap* tap
    cdef Py_ssize_t index
    at.term_count = 0
    for index in range(window.count):
        if is_inside(&d.x, under_tap(window, index, place)):
            tap = window.taps + index
            at.terms[at.term_count] = Term(
                tap.down * d.x.line_step + tap.right * d.x.pixel_step, d.weights + tap.index * d.x.channels
            )
            at.term_count += 1


cdef void convolve_line(const Depthwise* d, const Phase* phase, Place place, Stream* ahead) noexcept nogil:
    cdef const Window* window = &phase.window
    cdef Py_ssize_t pixels
    cdef Cursor at
    at.x = pixel_at(&d.x, Place(place.picture, place.y * window.stride_down, 0))
    at.y, at.bias, at.terms = pixel_at(&phase.y, place), d.bias, <Term*>room_of_thread(d.rooms)
    at.x_step, at.y_step = window.stride_right * d.x.pixel_step, phase.y.pixel_step
    at.y_line_step = phase.y.line_step
    while place.x < phase.y.width:
        if place.x == 0 or not are_columns_inside(&d.x, window, place.x - 1, 2):
            find_terms(d, window, place, &at)
        pixels = 4 if place.x + 4 <= phase.y.width else 2 if place.x + 2 <= phase.y.width else 1
        while pixels > 1 and not are_columns_inside(&d.x, window, place.x, pixels):
            pixels //= 2
        for _ in range(pixels):
            fetch_some(ahead)
        if pixels == 4:
            convolve_pixels(4, &at, d.x.channels)
        elif pixels == 2:
            convolve_pixels(2, &at, d.x.channels)
        else:
            convolve_pixels(1, &at, d.x.channels)
        place.x += pixels


cdef void convolve_lines(void* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """The phases take turns line by line, so that the inputs and the outputs are each gone through once."""
    cdef const Depthwise* d = <Depthwise*>job
    cdef const Phase* first = d.phases  # no other has more lines
    cdef Py_ssize_t line, phase, stride = first.window.stride_down
    cdef Stream ahead
    cdef Place place
    for line in range(start, stop):
        place = Place(line // first.y.height, line % first.y.height, 0)
        ahead = stream_of(
            pixel_at(&d.x, Place(place.picture, place.y * stride + first.window.bottom + 1, 0)),
            stride * d.x.width * d.x.channels,
            d.phase_count * first.y.width,
        )
        for phase in range(d.phase_count):
            if place.y < d.phases[phase].y.height:
                convolve_line(d, d.phases + phase, place, &ahead)


def depthwise(
    cnp.ndarray x not None, cnp.ndarray weights not None, cnp.ndarray bias, list phases not None, stride,
    int threads,
):
    cdef Depthwise d
    cdef Py_ssize_t index
    cdef Phase* table = <Phase*>PyMem_Malloc(len(phases) * sizeof(Phase))
    if table == NULL:
        raise MemoryError(f"no memory for {len(phases)} phases")
    try:
        for index, (y, taps) in enumerate(phases):
            table[index] = Phase(pictures_of(y), window_of(taps, stride))
        d.x, d.phases, d.phase_count, d.weights = pictures_of(x), table, len(phases), <real*>address(weights)
        threads = useful_threads(threads, d.phase_count * count_pixels(&table.y) * d.x.channels)
        d.rooms = reserve_rooms(threads, weights.shape[0] * sizeof(Term) // sizeof(real), d.x.channels)
        d.bias = d.rooms.zeros if bias is None else <real*>address(bias)
        with nogil:
            share_out(convolve_lines, &d, table.y.count * table.y.height, threads)
    finally:
        PyMem_Free(table)
