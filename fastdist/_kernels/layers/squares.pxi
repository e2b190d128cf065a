# How Winograd's convolutions cut pictures into squares of outputs.


cdef struct Grid:
    int side, points
    Py_ssize_t down, across, count  # squares
    Py_ssize_t top, left  # the inputs' padding


cdef enum:
    MOST_SORTED = 128

cdef enum Reach:
    # How a square reaches past its picture, in the order in which the squares are sorted.
    PAST_RIGHT
    INSIDE
    PAST_BOTTOM
    PAST_BOTH


cdef struct Order:
    # A square's last line of points serves only its last line of outputs, and its last column likewise. In
    # this order, the squares that need any one point are neighbours.
    Py_ssize_t rows[MOST_SORTED]  # of each square, in the tables of points
    Py_ssize_t ends[PAST_BOTH + 1]  # of the rows of each `Reach`


cdef struct Lookahead:
    # Squares whose pixels will soon be needed. The products fetch them a few lines at a time.
    const real* next
    Py_ssize_t length, pitch  # of a run of memory, and from one to the next
    Py_ssize_t runs_left, runs_at_a_time


cdef Grid grid_over(const Pictures* y, int side, padding) except *:
    cdef Py_ssize_t down = divide_up(y.height, side), across = divide_up(y.width, side)
    return Grid(side, (side + 2) * (side + 2), down, across, y.count * down * across, padding[0], padding[1])


cdef inline Reach reach_of(const Pictures* y, int side, Place place) noexcept nogil:
    cdef bint past_right = (place.x + 1) * side > y.width
    if (place.y + 1) * side > y.height:
        return PAST_BOTH if past_right else PAST_BOTTOM
    return PAST_RIGHT if past_right else INSIDE


cdef void sort_squares(const Pictures* y, const Grid* grid, Span squares, Order* order) noexcept nogil:
    cdef Place place = place_at(squares.first, grid.down, grid.across)
    cdef Reach reaches[MOST_SORTED]
    cdef Py_ssize_t square, reach, row = 0
    for square in range(squares.count):
        reaches[square] = reach_of(y, grid.side, place)
        move_on(&place, grid.down, grid.across)
    for reach in range(PAST_BOTH + 1):
        for square in range(squares.count):
            if reaches[square] == reach:
                order.rows[square], row = row, row + 1
        order.ends[reach] = row


cdef inline Span rows_that_need(const Order* order, bint last_line, bint last_column) noexcept nogil:
    """Return the rows of the squares that need a point, by whether it is in their last line and column."""
    cdef Py_ssize_t first = order.ends[<int>PAST_RIGHT] if last_column else 0
    cdef int last = INSIDE if last_line else PAST_BOTTOM if last_column else PAST_BOTH
    return Span(first, order.ends[last] - first)


cdef struct Points:
    # A table of (points, rows, channels).
    real* values
    Py_ssize_t point_pitch, row_pitch
    const Order* order  # without one, the rows follow the squares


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
    Transform kind, bint is_fused, const Pictures* pictures, Grid grid, Span squares, Span channels,
    Points points,
) noexcept nogil:
    cdef Fusion fusion = Fusion(is_fused and kind == OF_INPUTS, is_fused and kind == TO_OUTPUTS, NULL, 0)
    cdef Place corner, place = place_at(squares.first, grid.down, grid.across)
    cdef Py_ssize_t square, row
    cdef Square pixels, of_points
    if fusion.normalizes:
        fusion.coefficients, fusion.pitch = pictures.coefficients + channels.first, pictures.channels
    for square in range(squares.count):
        row = square if points.order == NULL else points.order.rows[square]
        of_points = evenly_spaced(points.values + row * points.row_pitch, points.point_pitch, grid.side + 2)
        corner = Place(place.picture, place.y * grid.side, place.x * grid.side)
        if kind == OF_INPUTS:
            corner.y, corner.x = corner.y - grid.top, corner.x - grid.left
        pixels = pixels_at(pictures, corner, grid.side + 2 if kind == OF_INPUTS else grid.side)
        pixels.corner += channels.first
        if kind == TO_OUTPUTS:
            transform(kind, grid.side, of_points, pixels, channels.count, fusion)
        else:
            transform(kind, grid.side, pixels, of_points, channels.count, fusion)
        move_on(&place, grid.down, grid.across)


cdef void_not_inlined transform_squares(
    Transform kind, const Pictures* pictures, const Grid* grid, Span squares, Span channels, Points points
) noexcept nogil:
    """Transform some channels of some squares from pixels to points, or back."""
    if kind == OF_GRADIENTS:
        transform_pixels(OF_GRADIENTS, False, pictures, grid[0], squares, channels, points)
    elif kind == OF_INPUTS and pictures.coefficients != NULL:
        transform_pixels(OF_INPUTS, True, pictures, grid[0], squares, channels, points)
    elif kind == OF_INPUTS:
        transform_pixels(OF_INPUTS, False, pictures, grid[0], squares, channels, points)
    elif pictures.adds:
        transform_pixels(TO_OUTPUTS, True, pictures, grid[0], squares, channels, points)
    else:
        transform_pixels(TO_OUTPUTS, False, pictures, grid[0], squares, channels, points)


cdef Lookahead look_ahead(
    const Pictures* pictures, const Grid* grid, Span squares, Span channels, Py_ssize_t fetches
) noexcept nogil:
    """Fetch the squares' share of the pixels in the order of memory, and so a line of squares early."""
    cdef Py_ssize_t all_pixels = count_pixels(pictures), step = pictures.pixel_step
    cdef double share = all_pixels / <double>grid.count
    cdef Py_ssize_t first = <Py_ssize_t>(squares.first * share) + grid.side * pictures.width
    cdef Py_ssize_t pixels = max(min(<Py_ssize_t>(squares.count * share), all_pixels - first), 0)
    cdef Py_ssize_t at_a_time = max(divide_up(pixels, fetches), 1)
    cdef const real* start = pictures.pixels + first * step + channels.first
    if step == channels.count:
        return Lookahead(start, at_a_time * step, at_a_time * step, divide_up(pixels, at_a_time), 1)
    return Lookahead(start, channels.count, step, pixels, at_a_time)


cdef inline void fetch_lines(Lookahead* ahead) noexcept nogil:
    cdef Py_ssize_t at
    for _ in range(min(ahead.runs_at_a_time, ahead.runs_left)):
        for at from 0 <= at < ahead.length by LINE:
            prefetch_far(ahead.next + at)
        ahead.next, ahead.runs_left = ahead.next + ahead.pitch, ahead.runs_left - 1
