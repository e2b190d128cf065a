# The arithmetic of _comm/tree.py. A table's row is a node's number, and then its values.


cdef void sum_runs(
    const floating* rows, Py_ssize_t width, const Py_ssize_t* edges, Py_ssize_t runs, double* sums
) noexcept nogil:
    cdef Py_ssize_t run, row, j
    for run in range(runs):
        for row in range(edges[run], edges[run + 1]):
            for j in range(width):
                sums[run * width + j] += rows[row * width + j]


def sum_rows(cnp.ndarray matrix not None, cnp.ndarray edges not None):
    cdef cnp.npy_intp shape[2]
    shape[0], shape[1] = edges.shape[0] - 1, matrix.shape[1]
    cdef cnp.ndarray sums = cnp.PyArray_ZEROS(2, shape, cnp.NPY_FLOAT64, False)
    cdef const Py_ssize_t* bounds = <Py_ssize_t*>address(edges)
    if cnp.PyArray_TYPE(matrix) == cnp.NPY_FLOAT32:
        sum_runs(<float*>address(matrix), shape[1], bounds, shape[0], <double*>address(sums))
    else:
        sum_runs(<double*>address(matrix), shape[1], bounds, shape[0], <double*>address(sums))
    return sums


cpdef Py_ssize_t parent_of(Py_ssize_t left, Py_ssize_t right) noexcept nogil:
    # A node's lowest bit is the number of grains under it.
    cdef Py_ssize_t span = 2 * (right & -right)
    return (left + right) // 2 if right & span and left == right - span else 0


cdef void combine(floating* left, const floating* right, Py_ssize_t width, bint statistics) noexcept nogil:
    cdef Py_ssize_t j
    if floating is double and statistics:
        merge_into(<double*>left + 1, <double*>right + 1, width // 3, True)
    else:
        for j in range(1, width):
            left[j] += right[j]


cdef Py_ssize_t climb(
    floating* table, Py_ssize_t width, Py_ssize_t* rows, Py_ssize_t count, bint statistics, bint whole
) noexcept nogil:
    """Combine siblings, and return how many roots are left. `rows` then starts with their rows."""
    cdef Py_ssize_t i, j, row, parent, roots = 0
    for i in range(count):  # a stable sort of what is nearly always in order
        j = i
        while j > 0 and table[rows[j - 1] * width] > table[i * width]:
            rows[j] = rows[j - 1]
            j -= 1
        rows[j] = i
    for i in range(count):
        row = rows[i]
        while roots:
            parent = parent_of(<Py_ssize_t>table[rows[roots - 1] * width], <Py_ssize_t>table[row * width])
            if parent == 0:
                break
            roots -= 1
            combine(table + rows[roots] * width, table + row * width, width, statistics)
            row = rows[roots]
            table[row * width] = parent
        rows[roots] = row
        roots += 1
    while whole and roots > 1:  # if the grains are no power of two
        roots -= 1
        combine(table + rows[roots - 1] * width, table + rows[roots] * width, width, statistics)
    return roots


cdef cnp.ndarray rows_of_roots(cnp.ndarray table, bint statistics, bint whole):
    cdef cnp.ndarray rows = cnp.PyArray_EMPTY(1, table.shape, cnp.NPY_INTP, False)
    cdef Py_ssize_t* order = <Py_ssize_t*>address(rows)
    cdef Py_ssize_t count = table.shape[0], width = table.shape[1]
    if cnp.PyArray_TYPE(table) == cnp.NPY_FLOAT32:
        return rows[:climb(<float*>address(table), width, order, count, statistics, whole)]
    return rows[:climb(<double*>address(table), width, order, count, statistics, whole)]


def roots(cnp.ndarray table not None, bint statistics=False):
    return table.take(rows_of_roots(table, statistics, False), 0)


def total(cnp.ndarray table not None, bint statistics=False):
    if table.shape[0] == 0:
        return cnp.PyArray_ZEROS(1, &table.shape[1], cnp.PyArray_TYPE(table), False)[1:]
    return table[rows_of_roots(table, statistics, True)[0], 1:]
