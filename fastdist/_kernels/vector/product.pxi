# Matrix products whose rows may overlap, as the patches of an image do. BLAS would need them copied apart.

from libc.stdint cimport int64_t
from libc.string cimport memset

cdef extern from *:
    ctypedef void void_not_inlined "__attribute__((noinline)) void"

cdef enum:
    # A tile's sums fill 12 registers, which leaves 4 of the 16 that the oldest CPUs have.
    TILE_ROWS = 6
    TILE_COLUMNS = 2 * LANES
    MAX_TERMS = 384  # summed in registers, before the sums are added to c
    MAX_COLUMNS = 512
    PACKED_VALUES = 131072 // sizeof(real)  # of b at a time: they stay in the L2 cache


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
    Py_ssize_t grain  # rows that one thread must do together
    bint add


cdef struct Block:
    # Some terms and columns of a product, with their part of b packed into panels of TILE_COLUMNS.
    const real* a
    Axis terms
    Py_ssize_t column, columns
    real* panels
    bint add


cdef struct Place:
    Py_ssize_t run, index


cdef inline Py_ssize_t take_next(const Axis* axis, Place* place) noexcept nogil:
    cdef Py_ssize_t offset = axis.starts[place.run] + place.index * axis.step
    place.index += 1
    if place.index == axis.length:
        place.run, place.index = place.run + 1, 0
    return offset


cdef void pack(const Product* p, Py_ssize_t first_term, const Block* block) noexcept nogil:
    cdef Py_ssize_t term, panel, j, n, depth = block.terms.runs * block.terms.length
    cdef const real* source
    cdef real* target
    for term in range(depth):
        for panel in range(divide_up(block.columns, TILE_COLUMNS)):
            source = p.b + (first_term + term) * p.columns + block.column + panel * TILE_COLUMNS
            target = block.panels + (panel * depth + term) * TILE_COLUMNS
            n = block.columns - panel * TILE_COLUMNS
            if n >= TILE_COLUMNS:
                store_real(target, load_real(source, LANES), LANES)
                store_real(target + LANES, load_real(source + LANES, LANES), LANES)
            else:
                for j in range(TILE_COLUMNS):
                    target[j] = source[j] if j < n else 0


cdef inline void deliver(real* target, vec v, bint add) noexcept nogil:
    store_real(target, v + load_real(target, LANES) if add else v, LANES)


cdef inline void multiply_tile(
    const real** rows, Axis terms, const real* panel, real** targets, Py_ssize_t column, bint add
) noexcept nogil:
    cdef Pair sums[TILE_ROWS]
    cdef vec value, left, right
    cdef const real* end
    cdef Py_ssize_t run, at
    cdef int r
    for r in range(TILE_ROWS):
        sums[r].first = sums[r].second = splat(0)
    for run in range(terms.runs):
        at, end = terms.starts[run], panel + terms.length * TILE_COLUMNS
        while panel < end:
            left, right = load_real(panel, LANES), load_real(panel + LANES, LANES)
            for r in range(TILE_ROWS):
                value = splat(rows[r][at])
                sums[r].first = multiply_add(value, left, sums[r].first)
                sums[r].second = multiply_add(value, right, sums[r].second)
            at, panel = at + terms.step, panel + TILE_COLUMNS
    for r in range(TILE_ROWS):
        deliver(targets[r] + column, sums[r].first, add)
        deliver(targets[r] + column + LANES, sums[r].second, add)


# Inlined, it would lose its registers to the loops around it.
cdef void_not_inlined multiply_tiles(
    const real** rows, const Axis* terms, const real* panels, real** targets, Py_ssize_t columns, bint add
) noexcept nogil:
    """`columns` is a multiple of TILE_COLUMNS."""
    cdef Py_ssize_t column = 0, depth = terms.runs * terms.length
    while column < columns:
        multiply_tile(rows, terms[0], panels + column * depth, targets, column, add)
        column += TILE_COLUMNS


cdef void multiply_last_columns(
    const real** rows, const Block* block, real** targets, Py_ssize_t column
) noexcept nogil:
    cdef real tile[TILE_ROWS][TILE_COLUMNS]
    cdef real* stand_ins[TILE_ROWS]
    cdef Py_ssize_t r, j, depth = block.terms.runs * block.terms.length
    for r in range(TILE_ROWS):
        stand_ins[r] = tile[r]
    multiply_tiles(rows, &block.terms, block.panels + column * depth, stand_ins, TILE_COLUMNS, False)
    for r in range(TILE_ROWS):
        for j in range(column, block.columns):
            targets[r][j] = tile[r][j - column] + (targets[r][j] if block.add else 0)


cdef void multiply_block(
    const Product* p, const Block* block, Py_ssize_t row, Py_ssize_t stop
) noexcept nogil:
    cdef const real* rows[TILE_ROWS]
    cdef real* targets[TILE_ROWS]
    cdef real unwanted[MAX_COLUMNS]  # for the rows that the last tile has too many
    cdef Place in_a = Place(row // p.a_rows.length, row % p.a_rows.length)
    cdef Place in_c = Place(row // p.c_rows.length, row % p.c_rows.length)
    cdef Py_ssize_t r, whole = block.columns - block.columns % TILE_COLUMNS
    memset(unwanted, 0, block.columns * sizeof(real))
    while row < stop:
        for r in range(TILE_ROWS):
            if row + r < stop:
                rows[r] = block.a + take_next(&p.a_rows, &in_a)
                targets[r] = p.c + take_next(&p.c_rows, &in_c) + block.column
            else:
                rows[r], targets[r] = rows[0], unwanted
        multiply_tiles(rows, &block.terms, block.panels, targets, whole, block.add)
        if whole < block.columns:
            multiply_last_columns(rows, block, targets, whole)
        row += TILE_ROWS


cdef void multiply_grains(void* product, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const Product* p = <Product*>product
    cdef real room[PACKED_VALUES + 16]
    cdef Py_ssize_t run, index, width, term = 0, length = p.terms.length
    cdef Py_ssize_t last_row = min(stop * p.grain, p.a_rows.runs * p.a_rows.length)
    # Terms that lie apart take a cache line each.
    cdef Py_ssize_t most = MAX_TERMS if p.terms.step == 1 else MAX_TERMS // 3
    cdef Block block
    block.panels = line_aligned(room)
    while term < p.terms.runs * length:
        # Whole runs of terms, or an even part of a long one.
        run, index = term // length, term % length
        block.terms = Axis(
            p.terms.starts + run,
            max(1, min(most // length, p.terms.runs - run)),
            min(divide_up(length, divide_up(length, most)), length - index),
            p.terms.step,
        )
        block.a, block.add, block.column = p.a + index * p.terms.step, p.add or term > 0, 0
        width = PACKED_VALUES // (block.terms.runs * block.terms.length * TILE_COLUMNS) * TILE_COLUMNS
        width = min(width, <Py_ssize_t>MAX_COLUMNS)
        while block.column < p.columns:
            block.columns = min(width, p.columns - block.column)
            pack(p, term, &block)
            multiply_block(p, &block, start * p.grain, last_row)
            block.column += width
        term += block.terms.runs * block.terms.length


cdef Axis axis_of(object axis) except *:
    cdef cnp.ndarray starts = axis.starts
    return Axis(<int64_t*>address(starts), starts.shape[0], axis.length, axis.step)


def multiply(
    cnp.ndarray a not None, a_rows, terms, cnp.ndarray b not None, cnp.ndarray c not None, c_rows,
    bint add=False, Py_ssize_t overlapping=1, *, int threads,
):
    cdef Product p
    p.a, p.b, p.c = <real*>address(a), <real*>address(b), <real*>address(c)
    p.a_rows, p.terms, p.c_rows = axis_of(a_rows), axis_of(terms), axis_of(c_rows)
    p.columns, p.add = b.shape[1], add
    # And whole tiles, so that the additions come in one order on any number of threads.
    p.grain = overlapping
    while p.grain % TILE_ROWS:
        p.grain += overlapping
    cdef Py_ssize_t rows = p.a_rows.runs * p.a_rows.length
    threads = useful_threads(threads, rows * cnp.PyArray_SIZE(b) // TILE_COLUMNS)
    if rows > 0:
        with nogil:
            share_out(multiply_grains, &p, divide_up(rows, p.grain), threads)
