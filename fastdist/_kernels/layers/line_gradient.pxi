# The gradient of a convolution's weights where the input has few channels, as a matrix of (taps × inputs,
# outputs) whose terms are pixels. The vectors run along the outputs, and nothing is packed.


cdef struct LineGradient:
    Pictures x, dy  # the first has its padding, and the second is dense
    const Py_ssize_t* offsets  # of each row's input, from its patch's corner
    Py_ssize_t stride_down, stride_right
    Schedule schedule  # over the lines of dy
    Blocks blocks
    real* roots
    Rooms rooms


cdef inline void find_lines(
    const LineGradient* g, const Step* step, Span rows, Rows* lines
) noexcept nogil:
    """Point at some rows' inputs for the first pixel of each of a step's lines. Further rows repeat."""
    cdef Place place = place_at(step.start, g.dy.height, 1)
    cdef Py_ssize_t line, r
    cdef real* corner
    for line in range(step.stop - step.start):
        corner = pixel_at(&g.x, Place(place.picture, place.y * g.stride_down, 0))
        for r in range(HEIGHT):
            lines[line].at[r] = corner + g.offsets[rows.first + min(r, rows.count - 1)]
        move_on(&place, g.dy.height, 1)


cdef void take_step(const LineGradient* g, const Item* item, const Step* step, real* room) noexcept nogil:
    cdef Py_ssize_t row = 0, column, slot_size = g.blocks.height * g.blocks.width
    cdef Py_ssize_t line_size = g.dy.width * g.dy.channels
    cdef Rows* lines = <Rows*>(room + 2 * g.schedule.levels * slot_size)
    cdef real* roots = g.roots + item.rows.first * g.blocks.columns + item.columns.first
    cdef Rows addends[MAX_ADDENDS]
    cdef Slots slots
    cdef Tile tile
    slots.passing_step = slots.waiting_step = slot_size
    slots.root_step = g.blocks.rows * g.blocks.columns
    tile.a, tile.runs, tile.length = lines, step.stop - step.start, g.dy.width
    tile.bands, tile.a_step, tile.b_pitch = 1, g.stride_right * g.x.pixel_step, g.dy.channels
    tile.ahead = <char*>(g.dy.pixels + step.stop * line_size)
    tile.ahead_step = min(divide_up(g.dy.channels * sizeof(real), divide_up(item.rows.count, HEIGHT)), 64)
    while row < item.rows.count:
        tile.rows = rows_of_next_tile(item.rows.count - row)
        find_lines(g, step, Span(item.rows.first + row, tile.rows), lines)
        for column from 0 <= column < item.columns.count by PANEL:
            tile.columns = min(item.columns.count - column, <Py_ssize_t>PANEL)
            tile.b = g.dy.pixels + step.start * line_size + item.columns.first + column
            slots.passing = Matrix(room + row * g.blocks.width + column, g.blocks.width)
            slots.waiting = Matrix(slots.passing.values + g.schedule.levels * slot_size, g.blocks.width)
            slots.roots = Matrix(roots + row * g.blocks.columns + column, g.blocks.columns)
            aim_at_slots(&g.schedule, step, &slots, addends, &tile)
            multiply_tile(&tile)
        row += tile.rows


cdef void differentiate_lines(void* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const LineGradient* g = <LineGradient*>job
    cdef Py_ssize_t index, step
    cdef Item item
    for index in range(start, stop):
        item = item_at(&g.schedule, g.blocks, index)
        for step in range(item.first_step, item.last_step):
            take_step(g, &item, step_at(&g.schedule, step), room_of_thread(g.rooms))


def line_gradient(
    cnp.ndarray x not None, cnp.ndarray dy not None, cnp.ndarray roots not None,
    cnp.ndarray offsets not None, stride, schedule, blocking, int threads,
):
    cdef LineGradient g
    g.x, g.dy, g.offsets = pictures_of(x), pictures_of(dy), <Py_ssize_t*>address(offsets)
    g.stride_down, g.stride_right = stride
    g.schedule, g.roots = schedule_of(schedule), <real*>address(roots)
    g.blocks = Blocks(offsets.shape[0], g.dy.channels, blocking.height, blocking.width)
    threads = useful_threads(threads, count_pixels(&g.dy) * g.blocks.rows * g.blocks.columns // 32)
    g.blocks = cut_into_blocks(&g.schedule, g.blocks, threads)
    cdef Py_ssize_t sums = 2 * g.schedule.levels * g.blocks.height * g.blocks.width
    g.rooms = reserve_rooms(threads, sums + g.schedule.chunk * sizeof(Rows) // sizeof(real), 0)
    with nogil:
        share_out(differentiate_lines, &g, count_items(&g.schedule, g.blocks), threads)
