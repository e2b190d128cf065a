# The memory that a kernel works in: a room for each thread, and a pixel of zeros that stands in for padding.

from libc.string cimport memset

cdef extern from *:
    ctypedef void void_not_inlined "__attribute__((noinline)) void"

cdef enum:
    HUGE_PAGE = 2097152


cdef struct Rooms:
    real* zeros
    real* shared
    real* first
    Py_ssize_t size


cdef Rooms reserve_rooms(int threads, Py_ssize_t size, Py_ssize_t zeros, Py_ssize_t shared=0) except *:
    cdef Rooms rooms
    rooms.size, zeros, shared = round_up(size, LINE), round_up(zeros, LINE), round_up(shared, LINE)
    # NumPy asks for huge pages from 4 MiB on. Small pages would fill the L2 cache's sets unevenly.
    cdef char* memory = reserve_bytes((zeros + shared + threads * rooms.size) * sizeof(real) + 2 * HUGE_PAGE)
    rooms.zeros = <real*>(memory + (0 - <size_t>memory) % HUGE_PAGE)
    rooms.shared = rooms.zeros + zeros
    rooms.first = rooms.shared + shared
    memset(rooms.zeros, 0, zeros * sizeof(real))
    return rooms


cdef inline real* room_of_thread(Rooms rooms) noexcept nogil:
    return rooms.first + current_part * rooms.size


cdef inline Py_ssize_t odd_lines(Py_ssize_t values) noexcept nogil:
    """Round a pitch up to an odd number of cache lines, so that rows fall into all the cache's sets."""
    return (divide_up(values, LINE) | 1) * LINE


cdef inline Py_ssize_t even_part(Py_ssize_t total, Py_ssize_t most, Py_ssize_t unit) noexcept nogil:
    """Return the size, in whole units, that cuts `total` into the fewest and most equal parts of `most`."""
    return round_up(divide_up(total, divide_up(total, most)), unit)


cdef inline void copy_values(real* target, const real* source, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t at = 0
    while at + LANES <= count:
        store_real(target + at, load_real(source + at, LANES), LANES)
        at += LANES
    if at < count:
        store_real(target + at, load_real(source + at, count - at), count - at)


cdef inline void add_to(real* target, vec v, Py_ssize_t n) noexcept nogil:
    store_real(target, v + load_real(target, n), n)


cdef struct Stream:
    # Memory that will soon be needed, and is fetched a few lines at a time while the arithmetic goes on.
    const real* next
    Py_ssize_t step


cdef inline Stream stream_of(const real* first, Py_ssize_t values, Py_ssize_t fetches) noexcept nogil:
    return Stream(first, round_up(divide_up(values, fetches), LINE))


cdef inline void fetch_some(Stream* stream) noexcept nogil:
    cdef Py_ssize_t at
    for at from 0 <= at < stream.step by LINE:
        prefetch_far(stream.next + at)
    stream.next += stream.step
