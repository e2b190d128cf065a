# All-reduce and all-gather through the ranks' slots. They are compiled whole, since between two kernels each
# line of Python runs with cold caches.

from libc.string cimport memcpy

cdef enum:
    # Up to here, a second meeting costs more than every rank combining everything itself.
    WHOLE_BYTES = 32768

DIRECT_BYTES = WHOLE_BYTES


cdef class Slots:
    cdef Gate gate
    cdef cnp.ndarray slots
    cdef object settle, combine

    def __init__(self, Gate gate not None, cnp.ndarray slots not None, settle, combine):
        self.gate, self.slots, self.settle, self.combine = gate, slots, settle, combine

    def reduce(self, cnp.ndarray source not None, cnp.ndarray target not None, str op, bytes header, what):
        cdef Py_ssize_t n, start = 0, size = cnp.PyArray_NBYTES(source)
        cdef char* mine = <char*>address(source)
        cdef char* result = <char*>address(target)
        if not (
            cnp.PyArray_CHKFLAGS(source, cnp.NPY_ARRAY_CARRAY_RO)
            and cnp.PyArray_CHKFLAGS(target, cnp.NPY_ARRAY_CARRAY)
            and cnp.PyArray_NBYTES(target) == size
        ):
            raise ValueError(f"{what} needs dense, aligned arrays of one size")
        if size <= WHOLE_BYTES:
            memcpy(self.next_slot(self.gate.rank), mine, size)
            self.meet(header, what)
            self.combine_part(mine, 0, size, result, source.descr, op)
            return
        while start < size:
            n = min(size - start, self.slots.shape[2])
            self.reduce_by_parts(mine + start, n, result + start, source.descr, op, header, what)
            start += n

    def gather(self, cnp.ndarray rows not None, bytes header, what):
        # Each slot starts with its rank's number of rows.
        cdef Py_ssize_t at, size, start = 0, longest = 0, room = self.slots.shape[2] - 64
        cdef Py_ssize_t own = cnp.PyArray_NBYTES(rows), width = rows.shape[1] * rows.itemsize
        cdef cnp.npy_intp shape[2]
        cdef cnp.ndarray joined = None
        cdef char* slot
        cdef int rank, side
        if not cnp.PyArray_IS_C_CONTIGUOUS(rows):
            raise ValueError(f"{what} needs a dense array")
        while joined is None or start < longest:
            side, slot = self.gate.meetings % 2, self.next_slot(self.gate.rank)
            (<Py_ssize_t*>slot)[0] = rows.shape[0]
            if start < own:
                memcpy(slot + 64, <char*>address(rows) + start, min(own - start, room))
            self.meet(header, what)
            if joined is None:
                shape[0], shape[1] = 0, rows.shape[1]
                for rank in range(self.gate.size):
                    shape[0] += (<Py_ssize_t*>self.slot(side, rank))[0]
                joined = cnp.PyArray_EMPTY(2, shape, cnp.PyArray_TYPE(rows), False)
            at = 0
            for rank in range(self.gate.size):
                slot = self.slot(side, rank)
                size = (<Py_ssize_t*>slot)[0] * width
                if start < size:
                    memcpy(<char*>address(joined) + at + start, slot + 64, min(size - start, room))
                at, longest = at + size, max(longest, size)
            start += room
        return joined

    cdef int reduce_by_parts(
        self, char* mine, Py_ssize_t size, char* result, cnp.dtype dtype, str op, bytes header, object what
    ) except -1:
        """Each rank combines one part, and then collects the others."""
        cdef Py_ssize_t step = (size + 64 * self.gate.size - 1) // (64 * self.gate.size) * 64
        cdef Py_ssize_t start = min(self.gate.rank * step, size), stop = min(start + step, size)
        cdef char* slot = self.next_slot(self.gate.rank)
        with nogil:
            memcpy(slot, mine, start)
            memcpy(slot + stop, mine + stop, size - stop)
        self.meet(header, what)
        # The parts lie side by side in one slot, so that one copy collects them.
        slot = self.next_slot(0)
        self.combine_part(mine, start, stop, slot, dtype, op)
        self.meet(header, what)
        with nogil:
            memcpy(result, slot, size)
        return 0

    cdef int combine_part(
        self, char* mine, Py_ssize_t start, Py_ssize_t stop, char* result, cnp.dtype dtype, str op
    ) except -1:
        """Bytes start to stop of what the others brought to the last meeting, and of `mine`."""
        cdef char* rows[MAX_ROWS]
        cdef int rank, side = (self.gate.meetings - 1) % 2
        cdef cnp.ndarray combined
        cdef bint floats = dtype.type_num in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64)
        if floats and op == "sum" and self.gate.size <= MAX_ROWS:
            for rank in range(self.gate.size):
                rows[rank] = (mine if rank == self.gate.rank else self.slot(side, rank)) + start
            if dtype.type_num == cnp.NPY_FLOAT32:
                add_in_order(<float**>rows, self.gate.size, <float*>(result + start), (stop - start) // 4)
            else:
                add_in_order(<double**>rows, self.gate.size, <double*>(result + start), (stop - start) // 8)
            return 0
        # A copy, since the others may be reading this rank's slot.
        parts = self.slots[side, :, start:stop].copy()
        memcpy(<char*>address(parts) + self.gate.rank * (stop - start), mine + start, stop - start)
        combined = self.combine(parts.view(dtype), op)
        memcpy(result + start, address(combined), stop - start)
        return 0

    cdef int meet(self, bytes header, object what) except -1:
        if not self.gate.meet(header):
            self.settle(what)
        return 0

    cdef char* slot(self, int side, int rank) noexcept:
        return <char*>address(self.slots) + side * self.slots.strides[0] + rank * self.slots.strides[1]

    cdef char* next_slot(self, int rank) noexcept:
        return self.slot(self.gate.meetings % 2, rank)
