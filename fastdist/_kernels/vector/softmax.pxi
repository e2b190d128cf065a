# Softmax cross entropy, with the same bits on any CPU.

from libc.stdint cimport int64_t


cdef inline real largest_of(const real* row, Py_ssize_t classes) noexcept nogil:
    """It may pass over a NaN, which spoils the row's total anyway."""
    cdef Py_ssize_t j, whole = classes - classes % LANES
    cdef real lanes[LANES]
    cdef real largest = row[0]
    cdef vec values, best = splat(largest)
    for j in range(whole // LANES):
        values = load_real(row + j * LANES, LANES)
        best = if_greater(values, best, values, best)
    store_real(lanes, best, LANES)
    for j in range(LANES):
        largest = max(largest, lanes[j])
    for j in range(whole, classes):
        largest = max(largest, row[j])
    return largest


cdef void softmax_rows(
    real* values, const int64_t* labels, Py_ssize_t rows, Py_ssize_t classes, real* losses
) noexcept nogil:
    """`values` are the logits, and become their gradient."""
    cdef Py_ssize_t i, j
    cdef real largest
    cdef real* row
    cdef double total
    for i in range(rows):
        row = values + i * classes
        largest = largest_of(row, classes)
        for j in range(classes):
            row[j] -= largest
        losses[i] = row[labels[i]]
    for i in range(rows * classes):
        values[i] = <real>exp_of_negative(values[i])
    for i in range(rows):
        row, total = values + i * classes, 0
        for j in range(classes):
            total += row[j]
        for j in range(classes):
            row[j] /= <real>total
        row[labels[i]] -= 1
        losses[i] = <real>(log_of_positive(total) - losses[i])


def cross_entropy(cnp.ndarray logits not None, labels):
    if sizeof(element) != sizeof(real):
        raise TypeError("logits are of float32 or float64")
    cdef cnp.ndarray gradient = cnp.PyArray_NewCopy(logits, cnp.NPY_CORDER)
    cdef cnp.ndarray losses = cnp.PyArray_EMPTY(1, logits.shape, cnp.PyArray_TYPE(logits), False)
    cdef cnp.ndarray chosen = cnp.PyArray_FROM_OTF(labels, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY)
    cdef const int64_t* places = <int64_t*>address(chosen)
    cdef Py_ssize_t i, rows = logits.shape[0], classes = logits.shape[1]
    for i in range(rows):
        if not 0 <= places[i] < classes:
            raise IndexError(f"there is no class {places[i]} among {classes}")
    softmax_rows(<real*>address(gradient), places, rows, classes, <real*>address(losses))
    return losses, gradient
