# What schedules, optimizers and random draws need of libm, with the same bits on any CPU.

from libc.math cimport M_PI, rint, sqrt
from libc.stdint cimport int64_t, uint64_t


cpdef double cos_pi(double x) noexcept nogil:
    cdef double quarters = rint(2 * x), r = (x - quarters / 2) * M_PI, series = 1
    cdef int n, quadrant = <int64_t>quarters & 3, odd = quadrant & 1
    for n in range(18, 0, -2):
        series = 1 - series * r * r / (n * (n - 1 + 2 * odd))
    return (r * series if odd else series) * (-1 if quadrant == 1 or quadrant == 2 else 1)


def power(double base, uint64_t exponent):
    cdef double result = 1
    while exponent:
        if exponent & 1:
            result *= base
        base, exponent = base * base, exponent >> 1
    return result


def box_muller(cnp.ndarray first not None, cnp.ndarray second not None):
    cdef double* u = <double*>address(first)
    cdef const double* v = <double*>address(second)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(first)):
        u[i] = sqrt(0 - 2 * log_of_positive(1 - u[i])) * cos_pi(2 * v[i])
    return first
