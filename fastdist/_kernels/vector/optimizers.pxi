# Optimizer steps: each reads the gradient, the parameter, its slots and its average once.

cdef enum:
    AVERAGED_AT_ONCE = 1024  # values, which the step has left in the L1 cache

cdef enum Rule:
    SGD
    MOMENTUM
    ADAM
    ADAGRAD


cdef struct Step:
    Rule rule
    real* parameter
    const real* gradient
    real* first  # the momentum, Adam's first moment or Adagrad's accumulator
    real* second  # Adam's second moment
    real gradient_scale, weight_decay, shrink, rate, epsilon
    real momentum, first_rate, second_rate, second_correction
    bint nesterov
    Average average  # its target is NULL if there is none


cdef struct State:
    vec parameter, first, second


cdef inline State stepped(Rule rule, Step s, Py_ssize_t i, Py_ssize_t n) noexcept nogil:
    cdef vec p = load_real(s.parameter + i, n), m = splat(0), v = splat(0)
    cdef vec g = load_real(s.gradient + i, n) * splat(s.gradient_scale)
    if s.weight_decay != 0:
        g = multiply_add(p, splat(s.weight_decay), g)
    if rule != SGD:
        m = load_real(s.first + i, n)
    if rule == ADAM:
        v = load_real(s.second + i, n)
        m = without_subnormals(multiply_add(g - m, splat(s.first_rate), m))
        v = without_subnormals(multiply_add(g * g - v, splat(s.second_rate), v))
        g = m / multiply_add(square_root(v), splat(s.second_correction), splat(s.epsilon))
    elif rule == ADAGRAD:
        m = multiply_add(g, g, m)
        g = g / (square_root(m) + splat(s.epsilon))
    elif rule == MOMENTUM:
        m = without_subnormals(multiply_add(m, splat(s.momentum), g))
        g = multiply_add(m, splat(s.momentum), g) if s.nesterov else m
    return State(multiply_add(g, splat(-s.rate), p * splat(s.shrink)), m, v)


cdef inline void step_vectors(Rule rule, Step s, int count, Py_ssize_t i, Py_ssize_t n) noexcept nogil:
    """Several at once, so that one's square root and division overlap the next one's."""
    cdef State states[GROUP]
    cdef Py_ssize_t j, at
    for j in range(count):
        at = i + j * LANES
        if j * LANES % LINE == 0:
            prefetch(s.parameter + at, PREFETCH_BYTES)
            prefetch(s.gradient + at, PREFETCH_BYTES)
            if rule != SGD:
                prefetch(s.first + at, PREFETCH_BYTES)
            if rule == ADAM:
                prefetch(s.second + at, PREFETCH_BYTES)
        states[j] = stepped(rule, s, at, n)
    for j in range(count):
        at = i + j * LANES
        store_real(s.parameter + at, states[j].parameter, n)
        if rule != SGD:
            store_real(s.first + at, states[j].first, n)
        if rule == ADAM:
            store_real(s.second + at, states[j].second, n)


cdef inline void step_range(Rule rule, Step s, Py_ssize_t i, Py_ssize_t end) noexcept nogil:
    cdef Py_ssize_t start, stop
    while i < end:
        start, stop = i, min(i + AVERAGED_AT_ONCE, end)
        while i + GROUP * LANES <= stop:
            step_vectors(rule, s, GROUP, i, LANES)
            i += GROUP * LANES
        while i < stop:
            step_vectors(rule, s, 1, i, min(stop - i, <Py_ssize_t>LANES))
            i += LANES
        if s.average.target != NULL:
            average_run(s.average, start, stop, False)


cdef void optimize_range(void* argument, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Step s = (<Step*>argument)[0]
    if s.rule == ADAM:
        step_range(ADAM, s, start, stop)
    elif s.rule == ADAGRAD:
        step_range(ADAGRAD, s, start, stop)
    elif s.rule == MOMENTUM:
        step_range(MOMENTUM, s, start, stop)
    else:
        step_range(SGD, s, start, stop)


def optimize(
    step, cnp.ndarray parameter not None, cnp.ndarray gradient not None, slots, cnp.ndarray average,
    int threads,
):
    if sizeof(element) != sizeof(real):
        raise TypeError("parameters are of float32 or float64")
    cdef Step s
    cdef Py_ssize_t size = cnp.PyArray_SIZE(parameter)
    s.rule = ADAM if step.rule == "adam" else ADAGRAD if step.rule == "adagrad" else SGD
    if s.rule == SGD and len(slots) > 0:
        s.rule = MOMENTUM
    s.parameter, s.gradient = <real*>address(parameter), <real*>address(gradient)
    s.first = <real*>address(slots[0]) if len(slots) > 0 else NULL
    s.second = <real*>address(slots[1]) if len(slots) > 1 else NULL
    s.gradient_scale, s.weight_decay, s.shrink = step.gradient_scale, step.weight_decay, step.shrink
    s.rate, s.epsilon, s.momentum, s.nesterov = step.rate, step.epsilon, step.momentum, step.nesterov
    s.first_rate, s.second_rate = step.first_rate, step.second_rate
    s.second_correction = step.second_correction
    s.average = Average(<real*>address(average), NULL, <element*>s.parameter, 0, size, step.average_rate)
    with nogil:
        share_out(optimize_range, &s, size, useful_threads(threads, size))
