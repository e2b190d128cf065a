# Arrays that start on a cache line. NumPy's start 16 bytes into one, so every wide store would split.
#
# Large ones start on a page. Otherwise an output often lies a few bytes further into its page than the
# input that was allocated before it, and then each load waits for the store before it.

from cpython.ref cimport Py_INCREF, PyTypeObject

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        PyTypeObject* kind, cnp.dtype dtype, int ndim, const cnp.npy_intp* shape,
        const cnp.npy_intp* strides, void* data, int flags, void* parent,
    )


def aligned_empty(tuple shape not None, cnp.dtype dtype not None, tuple strides=None):
    cdef cnp.npy_intp extents[64]
    cdef cnp.npy_intp steps[64]
    cdef cnp.npy_intp size, alignment
    cdef int axis, ndim = len(shape)
    cdef cnp.ndarray memory, array
    if ndim > 64 or (strides is not None and len(strides) != ndim):
        raise ValueError(f"no array has shape {shape} and strides {strides}")
    size = dtype.itemsize
    for axis in range(ndim):
        extents[axis] = shape[axis]
        steps[axis] = 0 if strides is None else strides[axis]
        size *= extents[axis]
    alignment = 4096 if size >= 131072 else 64
    size += alignment
    memory = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)
    Py_INCREF(dtype)  # the call takes this reference
    array = PyArray_NewFromDescr(
        <PyTypeObject*>cnp.ndarray, dtype, ndim, extents, NULL if strides is None else steps,
        <char*>address(memory) + (0 - <size_t>address(memory)) % alignment, cnp.NPY_ARRAY_WRITEABLE, NULL,
    )
    cnp.set_array_base(array, memory)
    return array
