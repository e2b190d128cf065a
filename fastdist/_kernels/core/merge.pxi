# The statistics of a whole from those of its parts, by Chan's formula, a part at a time. Equal means stay
# exactly what they are.


def merge_statistics(parts, bint between):
    cdef cnp.ndarray source = cnp.PyArray_FROM_OTF(parts, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_IN_ARRAY)
    cdef cnp.ndarray result = cnp.PyArray_ZEROS(2, &source.shape[1], cnp.NPY_FLOAT64, False)
    cdef Py_ssize_t part, c, count = source.shape[0], channels = source.shape[2]
    cdef const double* first = <double*>address(source)
    cdef const double* mean
    cdef double* whole = <double*>address(result)
    cdef double kept, weight, distance, total = 0
    if channels == 0:
        return result
    for part in range(count):
        mean = first + 3 * part * channels
        if mean[2 * channels] == 0:
            continue
        kept = total
        total += mean[2 * channels]
        kept, weight = kept / total, mean[2 * channels] / total
        for c in range(channels):
            distance = mean[c] - whole[c]
            whole[c] += weight * distance
            whole[channels + c] = kept * whole[channels + c] + weight * mean[channels + c]
            if between:
                whole[channels + c] += kept * weight * distance * distance
            whole[2 * channels + c] = total
    return result
