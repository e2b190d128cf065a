# NumPy's C API rather than memoryviews: bfloat16 arrays have no buffer protocol, and small calls are faster.

cimport numpy as cnp

cnp.import_array()


cdef inline void* address(cnp.ndarray array) noexcept:
    return NULL if array is None else cnp.PyArray_DATA(array)
