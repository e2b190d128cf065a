# exp and log from additions and multiplications alone, which every CPU rounds alike. Those of libm and NumPy
# differ in the last bit between versions and instruction sets. Each is within a few ulp.

from libc.math cimport INFINITY, M_LOG2E, M_SQRT1_2, frexp
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

cdef extern from *:
    """
    #define LN2_HIGH 0x1.62e42fee00000p-1 /* short enough for its product with an exponent to be exact */
    #define LN2_LOW 0x1.a39ef35793c76p-33
    #define ROUNDER 0x1.8p52 /* adding it leaves a whole number in the lowest bits */
    """
    const double LN2_HIGH, LN2_LOW, ROUNDER


cdef inline double exp_of_negative(double x) noexcept nogil:
    """It has no branch, so that loops over it are vectorised. What would be subnormal is zero."""
    cdef double shifted = x * M_LOG2E + ROUNDER, k = shifted - ROUNDER, power
    cdef double r = (x - k * LN2_HIGH) - k * LN2_LOW, r2 = r * r
    cdef double even = 1.0 / 40320 + r2 * (1.0 / 3628800 + r2 * (1.0 / 479001600))
    cdef double odd = 1.0 / 362880 + r2 * (1.0 / 39916800 + r2 * (1.0 / 6227020800.0))
    cdef uint64_t bits
    even = 1.0 / 2 + r2 * (1.0 / 24 + r2 * (1.0 / 720 + r2 * even))
    odd = 1.0 / 6 + r2 * (1.0 / 120 + r2 * (1.0 / 5040 + r2 * odd))
    memcpy(&bits, &shifted, 8)
    bits = (bits + 1023) << 52
    memcpy(&power, &bits, 8)
    power *= 1 + (r + r2 * (even + r * odd))
    return 0 if x < -708 else power


cdef inline double log_of_positive(double x) noexcept nogil:
    cdef int n, exponent
    cdef double s, series = 0, mantissa = frexp(x, &exponent)
    if not x < INFINITY:
        return x
    if mantissa < M_SQRT1_2:
        mantissa, exponent = 2 * mantissa, exponent - 1
    s = (mantissa - 1) / (mantissa + 1)  # the logarithm is twice its atanh
    for n in range(23, 1, -2):
        series = (series + 1.0 / n) * (s * s)
    return exponent * LN2_HIGH + (2 * s + (2 * s * series + exponent * LN2_LOW))
