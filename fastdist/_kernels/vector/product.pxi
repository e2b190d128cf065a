# Matrix products whose rows may overlap, as the patches of an image do. BLAS would need them copied apart.
#
# An element's terms are added in an order that the terms alone decide. So a row has the same bits whatever
# rows are beside it and however many threads there are, which BLAS does not promise.

from libc.stdint cimport int64_t
from libc.string cimport memcpy

cdef enum:
    TILE_COLUMNS = 2 * LANES
    MAX_TERMS = 256  # summed in registers, before the sums are added to c
    PACKED_VALUES = 262144 // sizeof(real)  # of b at a time: they stay in the L2 cache
    PACKED_PITCH = MAX_TERMS + 16  # of a packed row of a


cdef struct Axis:
    # Index i is at starts[i // length] + i % length * step.
    const int64_t* starts
    Py_ssize_t runs, length, step


cdef struct Product:
    const real* a
    const real* b
    real* c
    Axis a_rows, terms, c_rows
    Py_ssize_t columns
    bint add
    char* workspace


cdef struct Block:
    # Some terms and columns of a product. Their part of b is in panels of TILE_COLUMNS.
    const real* a
    Axis terms
    Py_ssize_t column, columns
    const real* panels
    Py_ssize_t term_pitch, panel_pitch
    bint add


cdef struct Rows:
    # Those of one tile. Past `count`, `a` repeats the first.
    const real* a[TILE_ROWS]
    real* c[TILE_ROWS]
    int count


cdef struct Place:
    Py_ssize_t run, index


cdef int64_t ORIGIN = 0


cdef inline Py_ssize_t take_next(const Axis* axis, Place* place) noexcept nogil:
    cdef Py_ssize_t offset = axis.starts[place.run] + place.index * axis.step
    place.index += 1
    if place.index == axis.length:
        place.run, place.index = place.run + 1, 0
    return offset


cdef void pack_columns(const real* b, Py_ssize_t pitch, Block* block, real* room) noexcept nogil:
    cdef Py_ssize_t term, panel, n, depth = block.terms.runs * block.terms.length
    cdef const real* source
    cdef real* target
    block.panels, block.term_pitch, block.panel_pitch = room, TILE_COLUMNS, depth * TILE_COLUMNS + LANES
    for term in range(depth):
        for panel in range(divide_up(block.columns, TILE_COLUMNS)):
            source = b + term * pitch + panel * TILE_COLUMNS
            target = room + panel * block.panel_pitch + term * TILE_COLUMNS
            n = min(block.columns - panel * TILE_COLUMNS, <Py_ssize_t>TILE_COLUMNS)
            prefetch(source, 4 * pitch * sizeof(real))
            store_real(target, load_real(source, min(n, <Py_ssize_t>LANES)), LANES)
            if n > LANES:
                prefetch(source + LANES, 4 * pitch * sizeof(real))
                store_real(target + LANES, load_real(source + LANES, n - LANES), LANES)


cdef Axis pack_rows(Rows* rows, const Axis* terms, real* room) noexcept nogil:
    """Rows or terms that are a power of two apart would push each other out of the L1 cache."""
    cdef Py_ssize_t run, i, at, depth = terms.runs * terms.length
    cdef bint adjacent = True
    cdef real* target = room
    cdef int r
    if terms.step == 1:
        for r in range(TILE_ROWS):
            target = room + r * PACKED_PITCH
            for run in range(terms.runs):
                at = terms.starts[run]
                memcpy(target + run * terms.length, rows.a[r] + at, terms.length * sizeof(real))
            rows.a[r] = target
        return Axis(&ORIGIN, 1, depth, 1)
    for r in range(TILE_ROWS):
        adjacent = adjacent and rows.a[r] == rows.a[0] + r
    for run in range(terms.runs):
        for i in range(terms.length):
            at = terms.starts[run] + i * terms.step
            if adjacent:
                prefetch(rows.a[0] + at, 2 * TILE_ROWS * sizeof(real))
                memcpy(target, rows.a[0] + at, TILE_ROWS * sizeof(real))
            else:
                for r in range(TILE_ROWS):
                    target[r] = rows.a[r][at]
            target += TILE_ROWS
    for r in range(TILE_ROWS):
        rows.a[r] = room + r
    return Axis(&ORIGIN, 1, depth, TILE_ROWS)


cdef inline void deliver_tile(
    int height, int vectors, const Pair* sums, const Rows* rows, Py_ssize_t column, bint add
) noexcept nogil:
    cdef int r
    for r in range(height):
        deliver(rows.c[r] + column, sums[r].first, LANES, add)
        if vectors == 2:
            deliver(rows.c[r] + column + LANES, sums[r].second, LANES, add)


cdef inline void multiply_tile(
    int height, int vectors, const Rows* rows, const Axis* terms, const Block* block, Py_ssize_t column
) noexcept nogil:
    cdef const real* panel = block.panels + column // TILE_COLUMNS * block.panel_pitch
    cdef Py_ssize_t run, at, end, last = block.columns - column - (vectors - 1) * LANES
    cdef Pair sums[TILE_ROWS]
    cdef vec value, left, right
    cdef int r
    cdef Pair spilled[TILE_ROWS]
    for r in range(height):
        sums[r].first = sums[r].second = splat(0)
        prefetch(rows.c[r] + column, 0)
        prefetch(rows.c[r] + column, (vectors - 1) * LANES * sizeof(real))
    for run in range(terms.runs):
        at = terms.starts[run]
        end = at + terms.length * terms.step
        while at != end:
            if vectors == 2:
                prefetch(panel, 8 * TILE_COLUMNS * sizeof(real))
                if TILE_COLUMNS > LINE:
                    prefetch(panel + LINE, 8 * TILE_COLUMNS * sizeof(real))
            left, right = load_real(panel, LANES), load_real(panel + (vectors - 1) * LANES, LANES)
            for r in range(height):
                value = splat(rows.a[r][at])
                sums[r].first = multiply_add(value, left, sums[r].first)
                if vectors == 2:
                    sums[r].second = multiply_add(value, right, sums[r].second)
            at, panel = at + terms.step, panel + block.term_pitch
    if last < LANES or rows.count < height:
        for r in range(height):
            spilled[r].first, spilled[r].second = sums[r].first, sums[r].second
        deliver_edge(spilled, rows, column, block.columns - column, block.add)
    elif block.add:
        deliver_tile(height, vectors, sums, rows, column, True)
    else:
        deliver_tile(height, vectors, sums, rows, column, False)


cdef void_not_inlined deliver_edge(
    const Pair* sums, const Rows* rows, Py_ssize_t column, Py_ssize_t columns, bint add
) noexcept nogil:
    cdef int r
    for r in range(rows.count):
        deliver(rows.c[r] + column, sums[r].first, min(columns, <Py_ssize_t>LANES), add)
        if columns > LANES:
            deliver(rows.c[r] + column + LANES, sums[r].second, min(columns - LANES, <Py_ssize_t>LANES), add)


# Inlined, it would lose its registers to the loops around it.
cdef void_not_inlined multiply_one_tile(
    const Rows* rows, const Axis* terms, const Block* block, Py_ssize_t column
) noexcept nogil:
    cdef bint wide = column + LANES < block.columns
    if rows.count > LOW_TILE_ROWS and wide:
        multiply_tile(TILE_ROWS, 2, rows, terms, block, column)
    elif rows.count > LOW_TILE_ROWS:
        multiply_tile(TILE_ROWS, 1, rows, terms, block, column)
    elif wide:
        multiply_tile(LOW_TILE_ROWS, 2, rows, terms, block, column)
    else:
        multiply_tile(LOW_TILE_ROWS, 1, rows, terms, block, column)


cdef void multiply_block(
    const Product* p, const Block* block, Py_ssize_t row, Py_ssize_t stop, real* room
) noexcept nogil:
    cdef Place in_a = Place(row // p.a_rows.length, row % p.a_rows.length)
    cdef Place in_c = Place(row // p.c_rows.length, row % p.c_rows.length)
    cdef bint conflicts = block.terms.step != 1 or p.a_rows.step * sizeof(real) % 4096 == 0
    cdef Py_ssize_t tile
    cdef Axis terms
    cdef Rows rows
    cdef int r
    while row < stop:
        rows.count = <int>min(stop - row, <Py_ssize_t>TILE_ROWS)
        for r in range(TILE_ROWS):
            if r < rows.count:
                rows.a[r] = block.a + take_next(&p.a_rows, &in_a)
                rows.c[r] = p.c + take_next(&p.c_rows, &in_c) + block.column
            else:
                rows.a[r], rows.c[r] = rows.a[0], rows.c[0]
        terms = block.terms
        if conflicts and block.columns >= 4 * TILE_COLUMNS:
            terms = pack_rows(&rows, &block.terms, room)
        for tile in range(divide_up(block.columns, TILE_COLUMNS)):
            multiply_one_tile(&rows, &terms, block, tile * TILE_COLUMNS)
        row += TILE_ROWS


cdef void multiply_tiles(void* product, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const Product* p = <Product*>product
    cdef real* room = <real*>own_room(p.workspace)
    cdef Py_ssize_t run, index, depth, width, term = 0, length = p.terms.length
    cdef Py_ssize_t runs = divide_up(p.terms.runs, divide_up(p.terms.runs, max(1, MAX_TERMS // length)))
    cdef Py_ssize_t last_row = min(stop * TILE_ROWS, p.a_rows.runs * p.a_rows.length)
    cdef const real* b
    cdef Block block
    while term < p.terms.runs * length:
        # Whole runs of terms, or an even part of a long one.
        run, index = term // length, term % length
        block.terms = Axis(
            p.terms.starts + run,
            min(runs, p.terms.runs - run),
            min(divide_up(length, divide_up(length, MAX_TERMS)), length - index),
            p.terms.step,
        )
        block.a, block.add, block.column = p.a + index * p.terms.step, p.add or term > 0, 0
        depth = block.terms.runs * block.terms.length
        width = divide_up(p.columns, PACKED_VALUES // (depth * TILE_COLUMNS + LANES) * TILE_COLUMNS)
        width = round_up(divide_up(p.columns, width), TILE_COLUMNS)
        while block.column < p.columns:
            b, block.columns = p.b + term * p.columns + block.column, min(width, p.columns - block.column)
            # A narrow b is as good as packed, and one that is read only once is not worth packing.
            if p.columns % LANES == 0 and (p.columns <= 2 * TILE_COLUMNS or stop - start == 1):
                block.panels, block.term_pitch, block.panel_pitch = b, p.columns, TILE_COLUMNS
            else:
                pack_columns(b, p.columns, &block, room)
            multiply_block(p, &block, start * TILE_ROWS, last_row, room + PACKED_VALUES)
            block.column += width
        term += depth


cdef Axis axis_of(object axis) except *:
    cdef cnp.ndarray starts = axis.starts
    # NumPy may give an axis of length 1 any stride, even 0.
    return Axis(<int64_t*>address(starts), starts.shape[0], axis.length, axis.step if axis.length > 1 else 1)


cdef int run_product(Product* p, Py_ssize_t terms, int threads) except -1:
    if sizeof(element) != sizeof(real):  # which leaves the rest out of half precision's modules
        raise TypeError("products are of float32 or float64")
    cdef Py_ssize_t rows = p.a_rows.runs * p.a_rows.length
    threads = useful_threads(threads, rows * terms * p.columns // TILE_COLUMNS)
    p.workspace = reserve_workspace(threads)
    if rows > 0 and terms * p.columns > 0:
        with nogil:
            share_out(multiply_tiles, p, divide_up(rows, TILE_ROWS), threads)
    return 0


def multiply(
    cnp.ndarray a not None, a_rows, terms, cnp.ndarray b not None, cnp.ndarray c not None, c_rows,
    bint add=False, *, int threads,
):
    cdef Product p
    p.a, p.b, p.c = <real*>address(a), <real*>address(b), <real*>address(c)
    p.a_rows, p.terms, p.c_rows = axis_of(a_rows), axis_of(terms), axis_of(c_rows)
    p.columns, p.add = b.shape[1], add
    run_product(&p, b.shape[0], threads)


cdef inline Axis line(Py_ssize_t length, Py_ssize_t step) noexcept nogil:
    return Axis(&ORIGIN, 1, length, step if length > 1 else 1)


def product(cnp.ndarray a not None, cnp.ndarray b not None, cnp.ndarray c not None, int threads):
    cdef Product p
    p.a, p.b, p.c = <real*>address(a), <real*>address(b), <real*>address(c)
    p.a_rows = line(a.shape[0], a.strides[0] // <Py_ssize_t>sizeof(real))
    p.terms = line(a.shape[1], a.strides[1] // <Py_ssize_t>sizeof(real))
    p.c_rows, p.columns, p.add = line(a.shape[0], b.shape[1]), b.shape[1], False
    if b.shape[0] == 0:
        c.fill(0)
    run_product(&p, b.shape[0], threads)
