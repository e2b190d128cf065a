# Optimizer steps: each reads the gradient, the parameter and its slots once.

cdef enum Rule:
    SGD
    ADAM
    ADAGRAD


cdef struct Step:
    Rule rule
    real* parameter
    const real* gradient
    real* first  # the momentum, Adam's first moment or Adagrad's accumulator; optional for SGD
    real* second  # Adam's second moment
    real gradient_scale, weight_decay, shrink, rate, epsilon
    real momentum, first_rate, second_rate, second_correction
    bint nesterov


cdef inline vec fetch_real(const real* array, Py_ssize_t i, Py_ssize_t n) noexcept nogil:
    prefetch(array + i, 1024)
    return load_real(array + i, n)


cdef inline void optimize_step(Step s, Py_ssize_t i, Py_ssize_t n) noexcept nogil:
    cdef vec m, v, p = fetch_real(s.parameter, i, n)
    cdef vec g = fetch_real(s.gradient, i, n) * splat(s.gradient_scale)
    if s.weight_decay != 0:
        g = multiply_add(p, splat(s.weight_decay), g)
    if s.rule == ADAM:
        m, v = fetch_real(s.first, i, n), fetch_real(s.second, i, n)
        m = without_subnormals(multiply_add(g - m, splat(s.first_rate), m))
        v = without_subnormals(multiply_add(g * g - v, splat(s.second_rate), v))
        store_real(s.first + i, m, n)
        store_real(s.second + i, v, n)
        g = m / multiply_add(square_root(v), splat(s.second_correction), splat(s.epsilon))
    elif s.rule == ADAGRAD:
        v = multiply_add(g, g, fetch_real(s.first, i, n))
        store_real(s.first + i, v, n)
        g = g / (square_root(v) + splat(s.epsilon))
    elif s.first != NULL:
        m = without_subnormals(multiply_add(fetch_real(s.first, i, n), splat(s.momentum), g))
        store_real(s.first + i, m, n)
        g = multiply_add(m, splat(s.momentum), g) if s.nesterov else m
    store_real(s.parameter + i, multiply_add(g, splat(-s.rate), p * splat(s.shrink)), n)


cdef void optimize_range(void* argument, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Step s = (<Step*>argument)[0]
    cdef Py_ssize_t i = start
    while i + LANES <= stop:
        optimize_step(s, i, LANES)
        i += LANES
    if i < stop:
        optimize_step(s, i, stop - i)


def optimize(step, cnp.ndarray parameter not None, cnp.ndarray gradient not None, slots, int threads):
    cdef Step s
    cdef Py_ssize_t size = cnp.PyArray_SIZE(parameter)
    s.rule = ADAM if step.rule == "adam" else ADAGRAD if step.rule == "adagrad" else SGD
    s.parameter, s.gradient = <real*>address(parameter), <real*>address(gradient)
    s.first = <real*>address(slots[0]) if len(slots) > 0 else NULL
    s.second = <real*>address(slots[1]) if len(slots) > 1 else NULL
    s.gradient_scale, s.weight_decay, s.shrink = step.gradient_scale, step.weight_decay, step.shrink
    s.rate, s.epsilon, s.momentum, s.nesterov = step.rate, step.epsilon, step.momentum, step.nesterov
    s.first_rate, s.second_rate = step.first_rate, step.second_rate
    s.second_correction = step.second_correction
    with nogil:
        share_out(optimize_range, &s, size, useful_threads(threads, size))
