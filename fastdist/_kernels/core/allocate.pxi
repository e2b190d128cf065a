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


cdef extern from "Python.h":
    Py_ssize_t references "Py_REFCNT"(void* item)
    void* item_of "PyList_GET_ITEM"(list items, Py_ssize_t index)

cdef enum:
    LARGE_BYTES = 131072


cdef cnp.ndarray new_bytes(cnp.npy_intp size):
    return cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)


cdef class Buffers:
    # malloc gives large blocks back to the system, and every step would then fault them in again.
    cdef list blocks  # the one that was taken last is at the end

    def __cinit__(self):
        self.blocks = []

    def empty(self, tuple shape not None, cnp.dtype dtype not None, tuple strides=None):
        return new_array(shape, dtype, strides, self)

    cdef cnp.ndarray take(self, cnp.npy_intp size):
        cdef Py_ssize_t i, best = -1
        cdef cnp.npy_intp length, least = 0
        for i in range(len(self.blocks)):
            # Every array over a block refers to it, so a free one has only the list's reference.
            if references(item_of(self.blocks, i)) == 1:
                length = (<cnp.ndarray>item_of(self.blocks, i)).shape[0]
                if length >= size and (best < 0 or length <= least):
                    best, least = i, length
        if best < 0:
            # Every free block is too small. Keeping them would add up all the sizes that a run grows through.
            for i in reversed(range(len(self.blocks))):
                if references(item_of(self.blocks, i)) == 1:
                    del self.blocks[i]
        self.blocks.append(new_bytes(size) if best < 0 else self.blocks.pop(best))
        return self.blocks[len(self.blocks) - 1]


cdef cnp.ndarray new_array(tuple shape, cnp.dtype dtype, tuple strides, Buffers buffers):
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
    alignment = 4096 if size >= LARGE_BYTES else 64
    if buffers is None or size < LARGE_BYTES:
        memory = new_bytes(size + alignment)
    else:
        memory = buffers.take(size + alignment)
    Py_INCREF(dtype)  # the call takes this reference
    array = PyArray_NewFromDescr(
        <PyTypeObject*>cnp.ndarray, dtype, ndim, extents, NULL if strides is None else steps,
        <char*>address(memory) + (0 - <size_t>address(memory)) % alignment, cnp.NPY_ARRAY_WRITEABLE, NULL,
    )
    cnp.set_array_base(array, memory)
    return array


def aligned_empty(tuple shape not None, cnp.dtype dtype not None, tuple strides=None):
    return new_array(shape, dtype, strides, None)
