# A weight's gradient is summed over grains in the order of _comm/tree.py, a piece at a time, while that piece
# is in the cache. _backend/layers/schedule.py lists the steps, and says what they mean.

cdef enum:
    MAX_ADDENDS = 64


cdef struct Step:
    Py_ssize_t start, stop, chunk_stop, target, addend_count
    Py_ssize_t addends[MAX_ADDENDS]  # only as many are there as the longest step has


cdef struct Schedule:
    const Py_ssize_t* steps
    Py_ssize_t step_size
    const Py_ssize_t* sections  # their edges among the steps
    Py_ssize_t section_count, levels, chunk


cdef struct Matrix:
    real* values
    Py_ssize_t pitch


cdef struct Slots:
    # Where the sums of one piece of the gradient lie. Each kind has its first slot, and a step to the next.
    Matrix passing, waiting, roots
    Py_ssize_t passing_step, waiting_step, root_step


cdef struct Blocks:
    # A gradient of (rows, columns) is cut into blocks. An item of work is one section's sum of one block.
    Py_ssize_t rows, columns, height, width


cdef struct Item:
    Span rows, columns
    Py_ssize_t first_step, last_step  # the latter is past the end


cdef Schedule schedule_of(schedule) except *:
    cdef cnp.ndarray steps = schedule.steps, sections = schedule.sections
    return Schedule(
        <Py_ssize_t*>address(steps), steps.shape[1], <Py_ssize_t*>address(sections), sections.shape[0] - 1,
        schedule.levels, schedule.chunk,
    )


cdef inline const Step* step_at(const Schedule* schedule, Py_ssize_t index) noexcept nogil:
    return <const Step*>(schedule.steps + index * schedule.step_size)


cdef inline Span rows_of_chunk(const Schedule* schedule, Py_ssize_t first_step) noexcept nogil:
    cdef const Step* first = step_at(schedule, first_step)
    return Span(first.start, step_at(schedule, first.chunk_stop - 1).stop - first.start)


cdef inline bint is_root(const Schedule* schedule, Py_ssize_t slot) noexcept nogil:
    return slot >= 2 * schedule.levels


cdef inline Matrix slot_at(const Schedule* schedule, const Slots* slots, Py_ssize_t slot) noexcept nogil:
    if slot < schedule.levels:
        return Matrix(slots.passing.values + slot * slots.passing_step, slots.passing.pitch)
    slot -= schedule.levels
    if slot < schedule.levels:
        return Matrix(slots.waiting.values + slot * slots.waiting_step, slots.waiting.pitch)
    return Matrix(slots.roots.values + (slot - schedule.levels) * slots.root_step, slots.roots.pitch)


cdef inline void aim_at_slots(
    const Schedule* schedule, const Step* step, const Slots* slots, Rows* addends, Tile* tile
) noexcept nogil:
    """Give a tile the step's addends and its target. `addends` is room for their rows."""
    cdef Py_ssize_t addend
    cdef Matrix slot
    tile.addends, tile.addend_count = addends, step.addend_count
    for addend in range(step.addend_count):
        slot = slot_at(schedule, slots, step.addends[addend])
        set_rows(&addends[addend], slot.values, slot.pitch)
    slot = slot_at(schedule, slots, step.target)
    set_rows(&tile.c, slot.values, slot.pitch)
    if is_root(schedule, step.target):
        prefetch_results(tile, HEIGHT * slot.pitch)


cdef inline Py_ssize_t count_items(const Schedule* schedule, Blocks blocks) noexcept nogil:
    cdef Py_ssize_t down = divide_up(blocks.rows, blocks.height)
    return schedule.section_count * down * divide_up(blocks.columns, blocks.width)


cdef Blocks cut_into_blocks(const Schedule* schedule, Blocks largest, int threads) noexcept nogil:
    """Make the blocks equal, and lower them until the threads have nearly equal shares."""
    cdef Blocks blocks = largest
    cdef Py_ssize_t items
    blocks.height = even_part(largest.rows, largest.height, 16)
    blocks.width = even_part(largest.columns, largest.width, PANEL)
    while blocks.height > 16:
        items = count_items(schedule, blocks)
        if 8 * round_up(items, threads) <= 9 * items:
            break
        blocks.height = even_part(blocks.rows, blocks.height - 16, 16)
    return blocks


cdef Item item_at(const Schedule* schedule, Blocks blocks, Py_ssize_t index) noexcept nogil:
    cdef Py_ssize_t down = divide_up(blocks.rows, blocks.height)
    cdef Place place = place_at(index, divide_up(blocks.columns, blocks.width), down)
    return Item(
        span_from(place.x * blocks.height, blocks.height, blocks.rows),
        span_from(place.y * blocks.width, blocks.width, blocks.columns),
        schedule.sections[place.picture],
        schedule.sections[place.picture + 1],
    )
