# Softmax cross entropy, with the same bits on any CPU.


cdef void softmax_rows(
    floating* values, const int64_t* labels, Py_ssize_t rows, Py_ssize_t classes, floating* losses
) noexcept nogil:
    """`values` are the logits, and become their gradient."""
    cdef Py_ssize_t i, j
    cdef floating largest
    cdef floating* row
    cdef double total
    for i in range(rows):
        row, largest = values + i * classes, values[i * classes]
        for j in range(classes):
            largest = max(largest, row[j])
        for j in range(classes):
            row[j] -= largest
        losses[i] = row[labels[i]]
    for i in range(rows * classes):
        values[i] = <floating>exp_of_negative(values[i])
    for i in range(rows):
        row, total = values + i * classes, 0
        for j in range(classes):
            total += row[j]
        for j in range(classes):
            row[j] /= <floating>total
        row[labels[i]] -= 1
        losses[i] = <floating>(log_of_positive(total) - losses[i])


def cross_entropy(cnp.ndarray logits not None, labels):
    cdef cnp.ndarray gradient = cnp.PyArray_NewCopy(logits, cnp.NPY_CORDER)
    cdef cnp.ndarray losses = cnp.PyArray_EMPTY(1, logits.shape, cnp.PyArray_TYPE(logits), False)
    cdef cnp.ndarray chosen = cnp.PyArray_FROM_OTF(labels, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY)
    cdef const int64_t* places = <int64_t*>address(chosen)
    cdef Py_ssize_t i, rows = logits.shape[0], classes = logits.shape[1]
    for i in range(rows):
        if not 0 <= places[i] < classes:
            raise IndexError(f"there is no class {places[i]} among {classes}")
    if cnp.PyArray_TYPE(logits) == cnp.NPY_FLOAT32:
        softmax_rows(<float*>address(gradient), places, rows, classes, <float*>address(losses))
    else:
        softmax_rows(<double*>address(gradient), places, rows, classes, <double*>address(losses))
    return losses, gradient
