# Arrays over a tensor's memory. torch's own way would fix the size of its storage, and DLPack's is slow.


def array_at(size_t pointer, tuple shape not None, tuple steps not None, tuple axes not None, owner):
    cdef cnp.npy_intp extents[4]
    cdef cnp.npy_intp strides[4]
    cdef Py_ssize_t place
    if len(axes) > 4:
        raise ValueError(f"axes is {axes}, but a layer's operands have four at most")
    for place, axis in enumerate(axes):
        extents[place] = 1 if axis is None else shape[axis]
        strides[place] = sizeof(real) if axis is None else <Py_ssize_t>steps[axis] * sizeof(real)
    cdef int number = cnp.NPY_FLOAT32 if sizeof(real) == 4 else cnp.NPY_FLOAT64
    cdef cnp.ndarray array = cnp.PyArray_New(
        cnp.ndarray, len(axes), extents, number, strides, <void*>pointer, 0, 0, None
    )
    cnp.set_array_base(array, owner)
    return array
