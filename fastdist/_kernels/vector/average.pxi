# Moving averages of many arrays in one call.

from libc.stdlib cimport free, malloc


cdef struct Average:
    real* target
    const element* value
    Py_ssize_t start, size  # as if all the arrays lay end to end
    real rate


cdef struct Averages:
    Average* items
    Py_ssize_t count


cdef inline void average_step(Average a, Py_ssize_t i, Py_ssize_t n) noexcept nogil:
    cdef vec old, value = load(a.value + i, n)
    # A rate of one copies exactly, even over a NaN.
    if a.rate != 1:
        old = load_real(a.target + i, n)
        value = multiply_add(value - old, splat(a.rate), old)
    store_real(a.target + i, value, n)


cdef void average_range(void* argument, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const Averages* job = <Averages*>argument
    cdef Average a
    cdef Py_ssize_t item, i, end
    for item in range(job.count):
        a = job.items[item]
        i, end = max(start - a.start, 0), min(stop - a.start, a.size)
        if a.rate == 0:
            continue
        while i + LINE <= end:
            prefetch(a.value + i, PREFETCH_BYTES)
            prefetch(a.target + i, PREFETCH_BYTES)
            for _ in range(LINE // LANES):
                average_step(a, i, LANES)
                i += LANES
        while i + LANES <= end:
            average_step(a, i, LANES)
            i += LANES
        if i < end:
            average_step(a, i, end - i)


cdef bint lies_like(object candidate, cnp.ndarray target, cnp.dtype dtype) except -1:
    """Whether `candidate` is an array of `dtype` whose elements lie as those of the dense `target` do."""
    cdef cnp.ndarray value
    cdef int axis, widening = sizeof(real) // sizeof(element)
    if type(candidate) is not cnp.ndarray:
        return False
    value = <cnp.ndarray>candidate
    if value.ndim != target.ndim or not cnp.PyArray_ISALIGNED(value):
        return False
    if value.descr is not dtype and value.descr != dtype:
        return False
    for axis in range(value.ndim):
        if value.shape[axis] != target.shape[axis]:
            return False
        if value.strides[axis] * widening != target.strides[axis]:
            if value.shape[axis] > 1 and cnp.PyArray_SIZE(value) > 0:
                return False
    return True


def average(list targets not None, list values not None, list rates not None, cnp.dtype dtype, int threads):
    cdef Averages job = Averages(NULL, len(targets))
    cdef Py_ssize_t i, size, total = 0
    cdef cnp.ndarray target
    if len(values) != job.count or len(rates) != job.count:
        raise ValueError("targets, values and rates differ in length")
    job.items = <Average*>malloc((job.count + 1) * sizeof(Average))
    if job.items == NULL:
        raise MemoryError(f"no memory to list {job.count} averages")
    try:
        for i in range(job.count):
            target = targets[i]
            if not lies_like(values[i], target, dtype):
                return False
            size = cnp.PyArray_SIZE(target)
            job.items[i] = Average(
                <real*>address(target), <element*>address(values[i]), total, size, rates[i]
            )
            total += size
        with nogil:
            share_out(average_range, &job, total, useful_threads(threads, total))
    finally:
        free(job.items)
    return True
