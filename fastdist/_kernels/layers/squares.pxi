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


cdef inline void find_sized(
    Square* square, const Pictures* pictures, Place corner, int side, real* outside
) noexcept nogil:
    cdef real* first = pixel_at(pictures, corner)
    cdef Place last = Place(corner.picture, corner.y + side - 1, corner.x + side - 1)
    cdef Py_ssize_t i, j
    for i in range(side):
        for j in range(side):
            square.at[i * side + j] = first + i * pictures.line_step + j * pictures.pixel_step
    if is_inside(pictures, corner) and is_inside(pictures, last):
        return
    for i in range(side):
        if <size_t>(corner.y + i) >= <size_t>pictures.height:
            for j in range(side):
                square.at[i * side + j] = outside
        if <size_t>(corner.x + i) >= <size_t>pictures.width:
            for j in range(side):
                square.at[j * side + i] = outside


cdef void_not_inlined find_pixels(
    Square* square, const Pictures* pictures, Place corner, int side, real* outside
) noexcept nogil:
    if side == 6:
        find_sized(square, pictures, corner, 6, outside)
    elif side == 4:
        find_sized(square, pictures, corner, 4, outside)
    else:
        find_sized(square, pictures, corner, 2, outside)


cdef inline void find_inputs(
    Square* square, const Pictures* x, const Grid* grid, Place place, real* outside
) noexcept nogil:
    cdef Place corner = Place(place.picture, place.y * grid.side - grid.top, place.x * grid.side - grid.left)
    find_pixels(square, x, corner, grid.side + 2, outside)


cdef inline void find_outputs(
    Square* square, const Pictures* y, const Grid* grid, Place place, real* outside
) noexcept nogil:
    find_pixels(square, y, Place(place.picture, place.y * grid.side, place.x * grid.side), grid.side, outside)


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
