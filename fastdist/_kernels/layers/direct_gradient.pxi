# The gradient of a convolution's weights, as a matrix of (outputs, taps × inputs) whose terms are pixels.


cdef struct DirectGradient:
    Pictures x, dy
    Window window
    Schedule schedule
    Blocks blocks
    real* roots
    Py_ssize_t x_pitch, dy_pitch  # of their packed chunks
    Rooms rooms


cdef struct Chunk:
    # Some pixels' patches of x and their gradients, packed, and where the next chunk's lie in memory.
    Span pixels
    Py_ssize_t first_step
    real* x
    real* dy
    const real* next_x
    const real* next_dy


cdef void pack_chunk(const DirectGradient* g, const Item* item, Chunk* chunk) noexcept nogil:
    cdef Place place = place_at(chunk.pixels.first, g.dy.height, g.dy.width)
    cdef Py_ssize_t first_tap = item.columns.first // g.x.channels
    cdef Py_ssize_t first_channel = item.columns.first % g.x.channels
    cdef Py_ssize_t pixel, tap, channel, done, count
    cdef const real* source
    for pixel in range(chunk.pixels.count):
        copy_values(chunk.dy + pixel * g.dy_pitch, pixel_at(&g.dy, place) + item.rows.first, item.rows.count)
        tap, channel, done = first_tap, first_channel, 0
        while done < item.columns.count:
            source = pixel_or(&g.x, under_tap(&g.window, tap, place), g.rooms.zeros)
            count = min(g.x.channels - channel, item.columns.count - done)
            copy_values(chunk.x + pixel * g.x_pitch + done, source + channel, count)
            tap, channel, done = tap + 1, 0, done + count
        move_on(&place, g.dy.height, g.dy.width)
    chunk.next_dy = pixel_at(&g.dy, place) + item.rows.first
    chunk.next_x = pixel_or(&g.x, under_tap(&g.window, first_tap, place), g.rooms.zeros) + first_channel


cdef inline void aim_ahead(
    const DirectGradient* g, const Item* item, const Chunk* chunk, Py_ssize_t turn, Tile* tile
) noexcept nogil:
    """Let each of a chunk's first tiles fetch one cache line of every pixel of the next chunk."""
    cdef Py_ssize_t lines_of_dy = divide_up(item.rows.count, LINE)
    tile.ahead, tile.ahead_step = <char*>chunk.x, 0
    if chunk.pixels.first + chunk.pixels.count == count_pixels(&g.dy):
        return
    if turn < lines_of_dy:
        tile.ahead = <char*>(chunk.next_dy + turn * LINE)
        tile.ahead_step = g.dy.pixel_step * sizeof(real)
    elif (turn - lines_of_dy) * LINE < min(item.columns.count, g.x.channels):
        tile.ahead = <char*>(chunk.next_x + (turn - lines_of_dy) * LINE)
        tile.ahead_step = g.window.stride_right * g.x.pixel_step * sizeof(real)


cdef inline void take_steps(
    const DirectGradient* g, const Chunk* chunk, const Slots* slots, Py_ssize_t row, Py_ssize_t column,
    Tile* tile,
) noexcept nogil:
    """Take all of a chunk's steps for one tile."""
    cdef Py_ssize_t index, pixel
    cdef Rows gradients
    cdef Rows addends[MAX_ADDENDS]
    cdef const Step* step
    tile.a = &gradients
    for index in range(chunk.first_step, step_at(&g.schedule, chunk.first_step).chunk_stop):
        step = step_at(&g.schedule, index)
        pixel = step.start - chunk.pixels.first
        set_rows(&gradients, chunk.dy + pixel * g.dy_pitch + row, 1)
        tile.b, tile.length = chunk.x + pixel * g.x_pitch + column, step.stop - step.start
        aim_at_slots(&g.schedule, step, slots, addends, tile)
        multiply_tile(tile)


cdef void multiply_chunk(
    const DirectGradient* g, const Item* item, const Chunk* chunk, real* room
) noexcept nogil:
    """A panel of x stays in the L1 cache while the tiles go down the block."""
    cdef Py_ssize_t row, column, turn = 0
    cdef real* waiting = room + g.schedule.levels * HEIGHT * PANEL
    cdef real* roots = g.roots + item.rows.first * g.blocks.columns + item.columns.first
    cdef Slots slots
    cdef Tile tile
    slots.passing, slots.passing_step = Matrix(room, PANEL), HEIGHT * PANEL
    slots.waiting_step, slots.root_step = g.blocks.height * g.blocks.width, g.blocks.rows * g.blocks.columns
    tile.bands, tile.runs, tile.a_step, tile.b_pitch = 1, 1, g.dy_pitch, g.x_pitch
    for column from 0 <= column < item.columns.count by PANEL:
        tile.columns, row = min(item.columns.count - column, <Py_ssize_t>PANEL), 0
        while row < item.rows.count:
            tile.rows = rows_of_next_tile(item.rows.count - row)
            slots.waiting = Matrix(waiting + column * g.blocks.height + row * PANEL, PANEL)
            slots.roots = Matrix(roots + row * g.blocks.columns + column, g.blocks.columns)
            aim_ahead(g, item, chunk, turn, &tile)
            take_steps(g, chunk, &slots, row, column, &tile)
            row, turn = row + tile.rows, turn + 1


cdef void differentiate_blocks(void* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const DirectGradient* g = <DirectGradient*>job
    cdef Py_ssize_t index, packed = g.schedule.chunk * (g.x_pitch + g.dy_pitch)
    cdef Item item
    cdef Chunk chunk
    chunk.dy = room_of_thread(g.rooms)
    chunk.x = chunk.dy + g.schedule.chunk * g.dy_pitch
    if g.blocks.columns % LANES or g.blocks.rows % 2:
        memset(chunk.dy, 0, packed * sizeof(real))  # stray subnormals would slow the tiles' idle lanes
    for index in range(start, stop):
        item = item_at(&g.schedule, g.blocks, index)
        chunk.first_step = item.first_step
        while chunk.first_step < item.last_step:
            chunk.pixels = rows_of_chunk(&g.schedule, chunk.first_step)
            pack_chunk(g, &item, &chunk)
            multiply_chunk(g, &item, &chunk, chunk.dy + packed)
            chunk.first_step = step_at(&g.schedule, chunk.first_step).chunk_stop


def weight_gradient(
    cnp.ndarray x not None, cnp.ndarray dy not None, cnp.ndarray roots not None, cnp.ndarray taps not None,
    stride, schedule, blocking, int threads,
):
    cdef DirectGradient g
    g.x, g.dy, g.window = pictures_of(x), pictures_of(dy), window_of(taps, stride)
    g.schedule, g.roots = schedule_of(schedule), <real*>address(roots)
    g.blocks = Blocks(g.dy.channels, g.window.count * g.x.channels, blocking.height, blocking.width)
    threads = useful_threads(threads, (count_pixels(&g.dy) + 16) * g.blocks.rows * g.blocks.columns // 32)
    g.blocks = cut_into_blocks(&g.schedule, g.blocks, threads)
    g.x_pitch, g.dy_pitch = odd_lines(min(g.blocks.width, g.blocks.columns)), odd_lines(g.blocks.height)
    cdef Py_ssize_t packed = g.schedule.chunk * (g.x_pitch + g.dy_pitch)
    cdef Py_ssize_t sums = g.schedule.levels * (HEIGHT * PANEL + g.blocks.height * g.blocks.width)
    g.rooms = reserve_rooms(threads, packed + sums, g.x.channels)
    with nogil:
        share_out(differentiate_blocks, &g, count_items(&g.schedule, g.blocks), threads)
