# The statistics of a whole from those of its parts, by Chan's formula.


def merge_statistics(parts, bint between):
    cdef cnp.ndarray source = cnp.PyArray_FROM_OTF(parts, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_IN_ARRAY)
    cdef cnp.ndarray result = cnp.PyArray_ZEROS(2, &source.shape[1], cnp.NPY_FLOAT64, False)
    cdef Py_ssize_t part, c, count = source.shape[0], channels = source.shape[2]
    cdef const double* first = <double*>address(source)
    cdef const double* mean
    cdef double* whole = <double*>address(result)
    cdef double weight, distance, total = 0
    if channels == 0:
        return result
    for part in range(count):
        total += first[(3 * part + 2) * channels]
    for part in range(count):
        mean = first + 3 * part * channels
        weight = mean[2 * channels] / max(total, 1.0)
        for c in range(channels):
            whole[c] += weight * mean[c]
    for part in range(count):
        mean = first + 3 * part * channels
        weight = mean[2 * channels] / max(total, 1.0)
        for c in range(channels):
            distance = mean[c] - whole[c] if between else 0
            # The weight comes first so that an empty part adds zero, however large the mean.
            whole[channels + c] += weight * mean[channels + c] + weight * distance * distance
            whole[2 * channels + c] = total
    return result
