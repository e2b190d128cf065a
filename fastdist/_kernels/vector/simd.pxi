# simd.h as Cython sees it. The C compiler supplies the true types; `vec` only has to look numeric here.

from libc.stdint cimport uint8_t

cdef extern from "vector/simd.h" nogil:
    ctypedef double real
    ctypedef double element
    ctypedef double vec
    enum:
        LANES
        WIDEST
        PARTS
        LINE
        REGISTERS
        PREFETCH_BYTES

    vec splat(real value)
    vec load(const element* p, Py_ssize_t n)
    void store(element* p, vec v, Py_ssize_t n)
    void stream(element* p, vec v)
    void finish_streams()
    vec load_real(const real* p, Py_ssize_t n)
    void store_real(real* p, vec v, Py_ssize_t n)
    bint follows_long_runs()
    void prefetch(const void* p, Py_ssize_t bytes_ahead)
    void prefetch_far(const void* p)

    vec multiply_add(vec a, vec b, vec c)
    vec square_root(vec v)
    real sum_lanes(vec v)
    vec keep_first(vec v, Py_ssize_t n)
    vec keep_last(vec v, Py_ssize_t n)
    vec keep_positive(vec v, vec gate)
    vec keep_masked(vec v, const uint8_t* mask, Py_ssize_t n)
    vec if_equal(vec a, vec b, vec yes, vec no)
    vec if_greater(vec a, vec b, vec yes, vec no)
    vec without_subnormals(vec v)

cdef enum:
    GROUP = 4  # vectors loaded together


cdef struct Pair:
    vec first, second
