# How Winograd's convolutions cut pictures into squares of outputs.


cdef struct Grid:
    int side, points
    Py_ssize_t down, across, count  # squares
    Py_ssize_t top, left  # the inputs' padding


cdef struct Lookahead:
    # Squares whose pixels will soon be needed. The products fetch them a few lines at a time.
    const Pictures* pictures
    const Grid* grid
    Span channels
    Place square
    Py_ssize_t top, left, line, lines_left, lines_at_a_time


cdef Grid grid_over(const Pictures* y, int side, padding) except *:
    cdef Py_ssize_t down = divide_up(y.height, side), across = divide_up(y.width, side)
    return Grid(side, (side + 2) * (side + 2), down, across, y.count * down * across, padding[0], padding[1])


cdef inline uint64_t bits_inside(Py_ssize_t first, int count, Py_ssize_t extent, int width) noexcept nogil:
    """Return `width` set bits for each of `count` places from `first` on that lies between 0 and `extent`."""
    cdef uint64_t one = 1
    cdef Py_ssize_t start = min(max(-first, 0), count), stop = max(min(extent - first, count), start)
    return (one << width * stop) - (one << width * start)


cdef inline Square pixels_at(const Pictures* pictures, Place corner, int side) noexcept nogil:
    cdef uint64_t columns = bits_inside(corner.x, side, pictures.width, 1) * 0x010101010101ULL
    cdef uint64_t lines = bits_inside(corner.y, side, pictures.height, 8)
    return Square(pixel_at(pictures, corner), pictures.line_step, pictures.pixel_step, lines & columns)


cdef inline void transform_pixels(
    Transform kind, const Pictures* pictures, Grid grid, Span squares, Span channels, Matrix points,
    Py_ssize_t point_pitch,
) noexcept nogil:
    cdef Place corner, place = place_at(squares.first, grid.down, grid.across)
    cdef Square pixels, of_points = evenly_spaced(points.values, point_pitch, grid.side + 2)
    for _ in range(squares.count):
        corner = Place(place.picture, place.y * grid.side, place.x * grid.side)
        if kind == OF_INPUTS:
            corner.y, corner.x = corner.y - grid.top, corner.x - grid.left
        pixels = pixels_at(pictures, corner, grid.side + 2 if kind == OF_INPUTS else grid.side)
        pixels.corner += channels.first
        if kind == TO_OUTPUTS:
            transform(kind, grid.side, of_points, pixels, channels.count)
        else:
            transform(kind, grid.side, pixels, of_points, channels.count)
        of_points.corner += points.pitch
        move_on(&place, grid.down, grid.across)


cdef void_not_inlined transform_squares(
    Transform kind, const Pictures* pictures, const Grid* grid, Span squares, Span channels, Matrix points,
    Py_ssize_t point_pitch,
) noexcept nogil:
    """Transform some squares' pixels to points, or back. `points` is the first point, with a row for each."""
    if kind == OF_INPUTS:
        transform_pixels(OF_INPUTS, pictures, grid[0], squares, channels, points, point_pitch)
    elif kind == OF_GRADIENTS:
        transform_pixels(OF_GRADIENTS, pictures, grid[0], squares, channels, points, point_pitch)
    else:
        transform_pixels(TO_OUTPUTS, pictures, grid[0], squares, channels, points, point_pitch)


cdef Lookahead look_ahead(
    const Pictures* pictures, const Grid* grid, bint of_inputs, Span squares, Span channels,
    Py_ssize_t fetches,
) noexcept nogil:
    """Of a square's inputs, only the lower right ones are new. The rest belong to earlier squares too."""
    cdef Py_ssize_t lines = max(min(squares.count, grid.count - squares.first), 0) * grid.side
    return Lookahead(
        pictures, grid, channels, place_at(squares.first, grid.down, grid.across),
        2 - grid.top if of_inputs else 0, 2 - grid.left if of_inputs else 0,
        0, lines, divide_up(lines, fetches),
    )


cdef inline void fetch_lines(Lookahead* ahead) noexcept nogil:
    cdef Py_ssize_t pixel, channel, side = ahead.grid.side
    cdef const real* first
    cdef Place place
    for _ in range(min(ahead.lines_at_a_time, ahead.lines_left)):
        place = ahead.square
        place.y, place.x = place.y * side + ahead.top + ahead.line, place.x * side + ahead.left
        first = pixel_at(ahead.pictures, place) + ahead.channels.first
        for pixel in range(side):
            for channel from 0 <= channel < ahead.channels.count by LINE:
                prefetch_far(first + pixel * ahead.pictures.pixel_step + channel)
        ahead.line, ahead.lines_left = ahead.line + 1, ahead.lines_left - 1
        if ahead.line == side:
            ahead.line = 0
            move_on(&ahead.square, ahead.grid.down, ahead.grid.across)
