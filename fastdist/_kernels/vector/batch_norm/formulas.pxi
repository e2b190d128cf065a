# Batch norm on one vector. The four passes differ only here; sums.pxi and sweeps.pxi do the walking.

cdef enum Pass:
    MOMENTS
    NORMALIZE
    GRADIENT_SUMS
    INPUT_GRADIENT


cdef struct Arrays:
    const element* x
    const element* residual  # optional
    const element* dy
    element* out  # y or dx
    element* dresidual  # optional
    bint relu
    real ceiling  # of the ReLU, or 0 if it has none


cdef inline int coefficients_used(Pass kind) noexcept nogil:
    if kind == MOMENTS:
        return CENTER + 1
    return COEFFICIENTS if kind == INPUT_GRADIENT else SHIFT + 1


cdef inline Arrays without_residual(Arrays a, bint relu) noexcept nogil:
    """Inlined with a constant `relu`, this takes the tests of the options out of a loop."""
    a.residual, a.dresidual, a.relu, a.ceiling = NULL, NULL, relu, 0
    return a


cdef inline void prefetch_inputs(Pass kind, Arrays a, Py_ssize_t i, Py_ssize_t ahead) noexcept nogil:
    prefetch(a.x + i, ahead)
    if kind == GRADIENT_SUMS or kind == INPUT_GRADIENT:
        prefetch(a.dy + i, ahead)
    if kind != MOMENTS and a.residual != NULL:
        prefetch(a.residual + i, ahead)


cdef inline vec before_activation(Arrays a, Coefficients k, vec d, Py_ssize_t i, Py_ssize_t n) noexcept nogil:
    cdef vec y = normalized(k, d)
    if a.residual != NULL:
        y = y + load(a.residual + i, n)
    return y


cdef inline Pair evaluate(Pass kind, Arrays a, Coefficients k, Py_ssize_t i, Py_ssize_t n) noexcept nogil:
    """Elements i to i + n. A summing pass adds up `first` and `first * second`; a writing pass stores
    `first` in `out`. Whichever of the two is dy behind the ReLU is also `dresidual`."""
    cdef Pair p
    cdef vec g, y, d = load(a.x + i, n) - k.center
    p.first = p.second = d
    if kind == NORMALIZE:
        p.first = before_activation(a, k, d, i, n)
        if a.relu:
            p.first = keep_positive(p.first, p.first)
        if a.ceiling != 0:
            p.first = if_greater(p.first, splat(a.ceiling), splat(a.ceiling), p.first)
    elif kind != MOMENTS:
        g = load(a.dy + i, n)
        if a.relu:
            y = before_activation(a, k, d, i, n)
            g = keep_positive(g, y)
            if a.ceiling != 0:
                g = keep_positive(g, splat(a.ceiling) - y)
        if kind == GRADIENT_SUMS:
            p.first = g
        else:
            p.first = gradient_of_input(k, d, g)
            p.second = g
    return p
