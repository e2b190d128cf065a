# Transposing in registers: for packing weights, and for moving pictures' channels first or last.

cdef extern from "layers/transpose.h" nogil:
    void transpose_vectors(vec* rows)

cdef enum:
    STRIP = 64  # pixels or channels that a thread transposes at a time


cdef inline void transpose_square(
    const real* source, Py_ssize_t source_pitch, real* target, Py_ssize_t target_pitch,
    Py_ssize_t rows, Py_ssize_t columns,
) noexcept nogil:
    cdef vec v[LANES]
    cdef int i
    for i in range(LANES):
        v[i] = load_real(source + i * source_pitch, columns) if i < rows else splat(0)
    transpose_vectors(v)
    for i in range(LANES):
        if i < columns:
            store_real(target + i * target_pitch, v[i], rows)


cdef void_not_inlined transpose_block(
    const real* source, Py_ssize_t source_pitch, real* target, Py_ssize_t target_pitch,
    Py_ssize_t rows, Py_ssize_t columns,
) noexcept nogil:
    """Set target[j, i] to source[i, j]. It follows a vector's worth of the source's rows at a time."""
    cdef Py_ssize_t i, j, height, width
    cdef const real* here
    cdef real* there
    for i from 0 <= i < rows by LANES:
        height = min(rows - i, <Py_ssize_t>LANES)
        for j from 0 <= j < columns by LANES:
            width = min(columns - j, <Py_ssize_t>LANES)
            here, there = source + i * source_pitch + j, target + j * target_pitch + i
            if height == LANES and width == LANES:
                transpose_square(here, source_pitch, there, target_pitch, LANES, LANES)
            elif height == LANES:
                transpose_square(here, source_pitch, there, target_pitch, LANES, width)
            else:
                transpose_square(here, source_pitch, there, target_pitch, height, width)


cdef struct Transposition:
    const real* source
    real* target
    Py_ssize_t rows, columns, matrix_step, row_step, strips


cdef void transpose_strips(void* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """The strips cut the longer side, so that the shorter is done while its pages and lines are at hand."""
    cdef const Transposition* t = <Transposition*>job
    cdef Py_ssize_t item, matrix, row, column, rows, columns
    for item in range(start, stop):
        matrix, row, column, rows, columns = item // t.strips, 0, 0, t.rows, t.columns
        if t.rows > t.columns:
            row = item % t.strips * STRIP
            rows = min(t.rows - row, <Py_ssize_t>STRIP)
        else:
            column = item % t.strips * STRIP
            columns = min(t.columns - column, <Py_ssize_t>STRIP)
        transpose_block(
            t.source + matrix * t.matrix_step + row * t.row_step + column, t.row_step,
            t.target + (matrix * t.columns + column) * t.rows + row, t.rows,
            rows, columns,
        )


def transpose(cnp.ndarray source not None, cnp.ndarray target not None, int threads):
    cdef Transposition t
    t.source, t.target = <real*>address(source), <real*>address(target)
    t.rows, t.columns = source.shape[1], source.shape[2]
    t.matrix_step, t.row_step = step_of(source, 0), step_of(source, 1)
    t.strips = divide_up(max(t.rows, t.columns), STRIP)
    threads = useful_threads(threads, cnp.PyArray_SIZE(source))
    with nogil:
        share_out(transpose_strips, &t, source.shape[0] * t.strips, threads)
