# Room for each thread's tables. They would overflow the small stacks that some programs give their threads.

import threading

cdef enum:
    ROOM_BYTES = 327680

cdef object kept = threading.local()


cdef char* reserve_bytes(Py_ssize_t count) except NULL:
    """The memory belongs to the calling thread, which keeps it for its next call."""
    cdef cnp.npy_intp size = count + 64
    cdef cnp.ndarray memory = getattr(kept, "memory", None)
    if memory is None or memory.shape[0] < size:
        memory = kept.memory = None  # or the old and the new would be held together
        memory = kept.memory = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)
    return <char*>address(memory) + (0 - <size_t>address(memory)) % 64


cdef inline char* reserve_workspace(int threads) except NULL:
    return reserve_bytes(<Py_ssize_t>threads * ROOM_BYTES)


cdef inline void* own_room(char* workspace) noexcept nogil:
    return workspace + <Py_ssize_t>current_part * ROOM_BYTES
