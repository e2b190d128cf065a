# Pictures, and the window that moves over them. The rows of a linear layer are one line of pixels.


cdef struct Pictures:
    # A pixel's channels are adjacent. The other axes have any steps.
    real* pixels
    Py_ssize_t count, height, width, channels
    Py_ssize_t picture_step, line_step, pixel_step
    # Only Winograd's method heeds these.
    const real* coefficients  # of a batch norm with a ReLU, through which the pixels are read
    bint adds  # results are added to the pixels


cdef struct Place:
    Py_ssize_t picture, y, x


cdef struct Tap:
    # The weights at `index` meet the input `down` and `right` of the output's place times the stride.
    Py_ssize_t index, down, right


cdef struct Window:
    const Tap* taps
    Py_ssize_t count, stride_down, stride_right
    Py_ssize_t top, left, bottom, right  # the taps' extremes


cdef inline Py_ssize_t step_of(cnp.ndarray array, int axis) noexcept:
    return array.strides[axis] // <Py_ssize_t>sizeof(real)


cdef Pictures pictures_of(cnp.ndarray array) noexcept:
    return Pictures(
        <real*>address(array), array.shape[0], array.shape[1], array.shape[2], array.shape[3],
        step_of(array, 0), step_of(array, 1), step_of(array, 2), NULL, False,
    )


cdef Window window_of(cnp.ndarray taps, stride) except *:
    cdef Window window = Window(<Tap*>address(taps), taps.shape[0], stride[0], stride[1], 0, 0, 0, 0)
    cdef Py_ssize_t index
    cdef Tap tap
    for index in range(window.count):
        tap = window.taps[index]
        window.top, window.bottom = min(window.top, tap.down), max(window.bottom, tap.down)
        window.left, window.right = min(window.left, tap.right), max(window.right, tap.right)
    return window


cdef inline Py_ssize_t count_pixels(const Pictures* pictures) noexcept nogil:
    return pictures.count * pictures.height * pictures.width


cdef inline Place place_at(Py_ssize_t number, Py_ssize_t height, Py_ssize_t width) noexcept nogil:
    return Place(number // (height * width), number // width % height, number % width)


cdef inline void move_on(Place* place, Py_ssize_t height, Py_ssize_t width) noexcept nogil:
    place.x += 1
    if place.x == width:
        place.x, place.y = 0, place.y + 1
        if place.y == height:
            place.y, place.picture = 0, place.picture + 1


cdef inline real* pixel_at(const Pictures* pictures, Place place) noexcept nogil:
    cdef real* picture = pictures.pixels + place.picture * pictures.picture_step
    return picture + place.y * pictures.line_step + place.x * pictures.pixel_step


cdef inline bint is_inside(const Pictures* pictures, Place place) noexcept nogil:
    return <size_t>place.y < <size_t>pictures.height and <size_t>place.x < <size_t>pictures.width


cdef inline real* pixel_or(const Pictures* pictures, Place place, real* outside) noexcept nogil:
    return pixel_at(pictures, place) if is_inside(pictures, place) else outside


cdef inline Place under_tap(const Window* window, Py_ssize_t tap, Place output) noexcept nogil:
    return Place(
        output.picture,
        output.y * window.stride_down + window.taps[tap].down,
        output.x * window.stride_right + window.taps[tap].right,
    )


cdef inline bint are_columns_inside(
    const Pictures* x, const Window* window, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    """Whether no tap of `count` neighbouring outputs lies to the left or to the right of the picture."""
    cdef Py_ssize_t stride = window.stride_right
    return first * stride + window.left >= 0 and (first + count - 1) * stride + window.right < x.width


cdef inline bint are_inside(
    const Pictures* x, const Window* window, Place first, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t y = first.y * window.stride_down
    cdef bint has_lines = y + window.top >= 0 and y + window.bottom < x.height
    return has_lines and are_columns_inside(x, window, first.x, count)
