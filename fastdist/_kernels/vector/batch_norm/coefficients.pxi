# Batch norm's coefficients. Pooling and convolutions apply them too, to spare it a pass over memory.
#
# Rows of the coefficient table. With d = x - center:
#   y  = d * scale + shift
#   dx = (dy + d * slope + offset) * scale
# The mean is subtracted first because x * a + b would cancel away the digits of x at a large mean.
# The scale comes last because a slope that included it would underflow long before dx does.
cdef enum:
    CENTER
    SCALE
    SHIFT
    SLOPE
    OFFSET
    COEFFICIENTS


cdef struct Coefficients:
    vec center, scale, shift, slope, offset


cdef inline vec normalized(Coefficients k, vec d) noexcept nogil:
    return multiply_add(d, k.scale, k.shift)


cdef inline vec gradient_of_input(Coefficients k, vec d, vec g) noexcept nogil:
    return (g + multiply_add(d, k.slope, k.offset)) * k.scale


cdef inline Coefficients coefficients_at(const real* column, Py_ssize_t pitch, Py_ssize_t n) noexcept nogil:
    """Load n columns of a table. Once this is inlined, the rows that are not used are not read."""
    return Coefficients(
        load_real(column + CENTER * pitch, n),
        load_real(column + SCALE * pitch, n),
        load_real(column + SHIFT * pitch, n),
        load_real(column + SLOPE * pitch, n),
        load_real(column + OFFSET * pitch, n),
    )
