# The transforms of Winograd's F(2×2, 3×3) and F(4×4, 3×3), as Lavin and Gray (2016) use them. A square of
# `side` × `side` outputs costs (side + 2)² products, one at each of its points, in place of 9 × side².
#
# The larger interpolates at 0, 1, -1, 1/2, -2 and infinity, where its factors stay nearer to 1, and so round
# less, than at the usual 0, ±1 and ±2. The smaller does at 0, 1, -1 and infinity.

from libc.stdint cimport uint64_t

cdef enum:
    MAX_SIDE = 6

cdef enum Transform:
    OF_INPUTS
    OF_WEIGHTS
    OF_GRADIENTS  # of the outputs
    TO_OUTPUTS  # the transpose of OF_GRADIENTS
    TO_WEIGHTS  # the transpose of OF_WEIGHTS


cdef struct Square:
    # Where a square's pixels, taps or points start.
    real* corner
    Py_ssize_t down, across
    uint64_t present  # of pixels: a bit for each that is inside its picture, and a byte for each line


cdef extern from *:
    """
    /* Otherwise GCC works out all of a square's offsets ahead of the loop, and keeps them on the stack. */
    FD_INLINE real *opaque(real *address) {
        __asm__("" : "+r"(address));
        return address;
    }
    """
    real* opaque(real* address) nogil


cdef inline bint is_present(const Square* square, int line, int column) noexcept nogil:
    return square.present & <uint64_t>1 << (8 * line + column) != 0


cdef inline vec plus_times(vec a, real factor, vec b) noexcept nogil:
    return multiply_add(splat(factor), b, a)


cdef inline void transform_of_two(Transform kind, const vec* v, vec* out) noexcept nogil:
    cdef vec both, half = splat(0.5)
    if kind == OF_INPUTS:
        out[0], out[1], out[2], out[3] = v[0] - v[2], v[1] + v[2], v[2] - v[1], v[3] - v[1]
    elif kind == OF_WEIGHTS:
        both = (v[0] + v[2]) * half
        out[0], out[1], out[2], out[3] = v[0], plus_times(both, 0.5, v[1]), plus_times(both, -0.5, v[1]), v[2]
    elif kind == OF_GRADIENTS:
        out[0], out[1], out[2], out[3] = v[0], v[0] + v[1], v[0] - v[1], v[1]
    elif kind == TO_OUTPUTS:
        out[0], out[1] = v[0] + (v[1] + v[2]), (v[1] - v[2]) + v[3]
    else:
        both = v[1] + v[2]
        out[0] = plus_times(v[0], 0.5, both)
        out[1] = (v[1] - v[2]) * half
        out[2] = plus_times(v[3], 0.5, both)


cdef inline void transform_of_four(Transform kind, const vec* v, vec* out) noexcept nogil:
    cdef vec odd, even, third, fourth
    if kind == OF_INPUTS:
        odd, even = v[3] - v[1], v[4] - v[2]
        out[0] = plus_times((v[0] - v[2]) + even, 1.5, odd)
        out[1] = plus_times(even + odd, 1.5, v[3] + v[2])
        out[2] = plus_times(even - odd, 1.5, v[3] - v[2])
        out[3] = plus_times(even, 2, odd)
        out[4] = plus_times(even, -0.5, odd)
        out[5] = plus_times((v[5] - v[3]) - odd, 1.5, even)
    elif kind == OF_WEIGHTS:
        even = v[0] + v[2]
        out[0] = v[0]
        out[1] = (v[1] + even) * splat(1.0 / 3)
        out[2] = (v[1] - even) * splat(1.0 / 3)
        out[3] = plus_times(plus_times(v[0], 0.25, v[2]), 0.5, v[1]) * splat(-16.0 / 15)
        out[4] = plus_times(plus_times(v[0], 4, v[2]), -2, v[1]) * splat(1.0 / 15)
        out[5] = v[2]
    elif kind == OF_GRADIENTS:
        even, odd = v[0] + v[2], v[1] + v[3]
        out[0], out[1], out[2] = v[0], even + odd, even - odd
        out[3] = plus_times(plus_times(v[0], 0.25, v[2]), 0.5, plus_times(v[1], 0.25, v[3]))
        out[4] = plus_times(plus_times(v[0], 4, v[2]), -2, plus_times(v[1], 4, v[3]))
        out[5] = v[3]
    elif kind == TO_OUTPUTS:
        even, odd = v[1] + v[2], v[1] - v[2]
        out[0] = (v[0] + even) + (v[3] + v[4])
        out[1] = plus_times(plus_times(odd, 0.5, v[3]), -2, v[4])
        out[2] = plus_times(plus_times(even, 0.25, v[3]), 4, v[4])
        out[3] = plus_times(plus_times(odd, 0.125, v[3]), -8, v[4]) + v[5]
    else:
        even, odd = (v[1] - v[2]) * splat(1.0 / 3), (v[1] + v[2]) * splat(1.0 / 3)
        third, fourth = v[3] * splat(-16.0 / 15), v[4] * splat(1.0 / 15)
        out[0] = (v[0] + even) + (third + fourth)
        out[1] = plus_times(plus_times(odd, 0.5, third), -2, fourth)
        out[2] = plus_times(plus_times(even, 0.25, third), 4, fourth) + v[5]


cdef inline void transform_line(Transform kind, int side, const vec* v, vec* out) noexcept nogil:
    if side == 2:
        transform_of_two(kind, v, out)
    else:
        transform_of_four(kind, v, out)


cdef struct Fusion:
    # What is done to the pixels on their way in or out.
    bint normalizes, adds  # constants, once inlined
    const real* coefficients
    Py_ssize_t pitch


cdef inline vec load_pixel(const real* place, bint normalizes, Coefficients k) noexcept nogil:
    cdef vec value = load_real(place, LANES)
    if not normalizes:
        return value
    value = normalized(k, value - k.center)
    return keep_positive(value, value)


cdef inline void transform_vector(
    Transform kind, int side, const Square* source, const Square* target, Py_ssize_t channel, Fusion fusion
) noexcept nogil:
    """Transform one vector of a square's channels."""
    cdef int before = 3 if kind == OF_WEIGHTS else side if kind == OF_GRADIENTS else side + 2
    cdef int after = 3 if kind == TO_WEIGHTS else side if kind == TO_OUTPUTS else side + 2
    cdef bint from_pixels = kind == OF_INPUTS or kind == OF_GRADIENTS
    cdef vec columns[MAX_SIDE][MAX_SIDE]
    cdef vec line[MAX_SIDE]
    cdef vec result[MAX_SIDE]
    cdef real* first = source.corner + channel
    cdef real* place
    cdef Coefficients k
    cdef int i, j
    if fusion.normalizes:
        k = coefficients_at(fusion.coefficients + channel, fusion.pitch, LANES)
    for j in range(before):
        place = first
        for i in range(before):
            line[i] = splat(0)
            if not from_pixels or is_present(source, i, j):
                line[i] = load_pixel(place, fusion.normalizes, k)
            place = opaque(place + source.down)
        transform_line(kind, side, line, columns[j])
        first = opaque(first + source.across)
    first = target.corner + channel
    for i in range(after):
        for j in range(before):
            line[j] = columns[j][i]
        transform_line(kind, side, line, result)
        place = first
        for j in range(after):
            if kind != TO_OUTPUTS or is_present(target, i, j):
                store_real(place, result[j] + load_real(place, LANES) if fusion.adds else result[j], LANES)
            place = opaque(place + target.across)
        first = opaque(first + target.down)


cdef inline void transform(
    Transform kind, int side, Square source, Square target, Py_ssize_t channels, Fusion fusion
) noexcept nogil:
    """Transform some channels of one square. They are whole vectors."""
    cdef Py_ssize_t channel
    for channel from 0 <= channel < channels by LANES:
        if side == 2:
            transform_vector(kind, 2, &source, &target, channel, fusion)
        else:
            transform_vector(kind, 4, &source, &target, channel, fusion)


cdef inline Fusion unfused() noexcept nogil:
    return Fusion(False, False, NULL, 0)


cdef inline Square evenly_spaced(real* first, Py_ssize_t pitch, int side) noexcept nogil:
    """Return the square whose `side` × `side` points or taps lie `pitch` apart."""
    return Square(first, side * pitch, pitch, 0)
