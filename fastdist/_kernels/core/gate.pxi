# Where the ranks of one host meet in shared memory.

from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from * nogil:
    """
    #define load_acquire(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
    #define store_release(p, value) __atomic_store_n(p, value, __ATOMIC_RELEASE)
    #if defined(__x86_64__)
    #define relax() __builtin_ia32_pause()
    #elif defined(__aarch64__)
    #define relax() __asm__ volatile("yield")
    #else
    #define relax()
    #endif
    """
    int64_t load_acquire(const int64_t* p)
    void store_release(int64_t* p, int64_t value)
    void relax()

cdef enum:
    NOTE_BYTES = 192


cdef struct Mailbox:
    # Written by its owner alone. A rank is at most one meeting ahead of any other, so two of
    # everything suffice: what was brought to meeting n stays untouched until meeting n + 1 is over.
    int64_t meetings
    char _rest_of_cache_line[120]
    char notes[2][NOTE_BYTES]


MAILBOX_BYTES = sizeof(Mailbox)
HEADER_BYTES = NOTE_BYTES


cdef double seconds() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + now.tv_nsec * 1e-9


cdef class Gate:
    cdef cnp.ndarray memory
    cdef Mailbox* mailboxes
    cdef int rank, size, spins
    cdef readonly int64_t meetings

    def __init__(self, cnp.ndarray memory not None, int rank, int size, bint crowded):
        self.memory, self.mailboxes, self.rank, self.size = memory, <Mailbox*>address(memory), rank, size
        # With more ranks than cores, spinning only keeps the awaited rank from running.
        self.spins = 0 if crowded else 200

    cdef bint everyone_is_here(self) noexcept nogil:
        cdef int rank
        for rank in range(self.size):
            if load_acquire(&self.mailboxes[rank].meetings) < self.meetings:
                return False
        return True

    cdef bint wait_briefly(self) noexcept nogil:
        cdef double until = 0
        for _ in range(self.spins):
            if self.everyone_is_here():
                return True
            relax()
        while True:
            sched_yield()
            if self.everyone_is_here():
                return True
            if until == 0:
                until = seconds() + 0.05
            elif seconds() > until:
                return False

    cpdef arrive(self, bytes header):
        if len(header) != NOTE_BYTES:
            raise ValueError(f"a header has {NOTE_BYTES} bytes, not {len(header)}")
        self.meetings += 1
        memcpy(self.mailboxes[self.rank].notes[self.meetings % 2], <const char*>header, NOTE_BYTES)
        store_release(&self.mailboxes[self.rank].meetings, self.meetings)

    cpdef bint unanimous(self) noexcept:
        cdef int rank, side = self.meetings % 2
        for rank in range(1, self.size):
            if memcmp(self.mailboxes[rank].notes[side], self.mailboxes[0].notes[side], NOTE_BYTES):
                return False
        return True

    cpdef bint meet(self, bytes header) except -1:
        self.arrive(header)
        cdef bint complete = self.everyone_is_here()
        if not complete:
            with nogil:
                complete = self.wait_briefly()
        return complete and self.unanimous()

    def headers(self):
        return [
            self.mailboxes[rank].notes[self.meetings % 2][:NOTE_BYTES]
            if load_acquire(&self.mailboxes[rank].meetings) >= self.meetings else None
            for rank in range(self.size)
        ]
