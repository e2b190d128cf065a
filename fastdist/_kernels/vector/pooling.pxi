# Max pooling of channels-last images.

from libc.string cimport memset

cdef enum PoolingPass:
    POOL
    UNPOOL
    UNPOOL_THROUGH_NORM  # and on through the batch norm before the pooling, whose input is pooled again


cdef struct Windows:
    PoolingPass kind
    Py_ssize_t height, width, channels, out_height, out_width, size_y, size_x
    const real* x  # (n, height, width, channels)
    real* dx
    real* values  # (n, out_height, out_width, channels): the maxima, or their gradients
    real* winners  # which place in its window each maximum came from; optional
    const real* coefficients
    bint relu


cdef inline Py_ssize_t offset_in_window(const Windows* w, Py_ssize_t y, Py_ssize_t x) noexcept nogil:
    return (y * w.width + x) * w.channels


cdef inline Pair find_maximum(const Windows* w, Py_ssize_t corner, Py_ssize_t n) noexcept nogil:
    """Return the maximum of a window, and its place."""
    cdef Py_ssize_t y, x
    cdef const real* pixel
    cdef vec value, best = load_real(w.x + corner, n), winner = splat(0), place = splat(0)
    for y in range(w.size_y):
        for x in range(w.size_x):
            pixel = w.x + corner + offset_in_window(w, y, x)
            prefetch(pixel, offset_in_window(w, w.size_y, 0) * sizeof(real))
            if y > 0 or x > 0:
                value, place = load_real(pixel, n), place + splat(1)
                winner, best = if_greater(value, best, place, winner), if_greater(value, best, value, best)
    return Pair(best, winner)


cdef inline void store_gradient(
    PoolingPass kind, const Windows* w, Coefficients k, vec g, Py_ssize_t at, Py_ssize_t n
) noexcept nogil:
    if kind == UNPOOL_THROUGH_NORM:
        g = gradient_of_input(k, load_real(w.x + at, n) - k.center, g)
    prefetch(w.dx + at, offset_in_window(w, w.size_y, 0) * sizeof(real))
    store_real(w.dx + at, g, n)


cdef inline void pool_window(
    PoolingPass kind, const Windows* w, Py_ssize_t corner, Py_ssize_t at, Py_ssize_t channel, Py_ssize_t n
) noexcept nogil:
    cdef Py_ssize_t y, x
    cdef vec g, winner, place = splat(0)
    cdef Coefficients k
    cdef Pair maximum
    corner, at = corner + channel, at + channel
    prefetch(w.values + at, PREFETCH_BYTES)
    if kind == POOL:
        maximum = find_maximum(w, corner, n)
        store_real(w.values + at, maximum.first, n)
        if w.winners != NULL:
            store_real(w.winners + at, maximum.second, n)
        return
    g = load_real(w.values + at, n)
    if kind == UNPOOL:
        winner = load_real(w.winners + at, n)
    else:
        k, maximum = coefficients_at(w.coefficients + channel, w.channels, n), find_maximum(w, corner, n)
        winner = maximum.second
        if w.relu:
            g = keep_positive(g, normalized(k, maximum.first - k.center))
    for y in range(w.size_y):
        for x in range(w.size_x):
            at = corner + offset_in_window(w, y, x)
            store_gradient(kind, w, k, if_equal(winner, place, g, splat(0)), at, n)
            place = place + splat(1)


cdef void fill_spare_pixels(const Windows* w, Py_ssize_t first) noexcept nogil:
    """Write the gradients of an image's pixels that are in no window."""
    cdef Py_ssize_t y, x, channel, n, at
    cdef Coefficients k
    for y in range(w.height):
        for x in range(w.out_width * w.size_x if y < w.out_height * w.size_y else 0, w.width):
            at = first + offset_in_window(w, y, x)
            if w.kind == UNPOOL:
                memset(w.dx + at, 0, w.channels * sizeof(real))
                continue
            for channel from 0 <= channel < w.channels by LANES:
                n = min(w.channels - channel, <Py_ssize_t>LANES)
                k = coefficients_at(w.coefficients + channel, w.channels, n)
                store_gradient(UNPOOL_THROUGH_NORM, w, k, splat(0), at + channel, n)


cdef inline void walk_windows(PoolingPass kind, Windows w, Py_ssize_t image) noexcept nogil:
    cdef Py_ssize_t y, x, channel, corner, first = image * w.height * w.width * w.channels
    cdef Py_ssize_t at = image * w.out_height * w.out_width * w.channels
    for y in range(w.out_height):
        for x in range(w.out_width):
            corner, channel = first + offset_in_window(&w, y * w.size_y, x * w.size_x), 0
            while channel + LANES <= w.channels:
                pool_window(kind, &w, corner, at, channel, LANES)
                channel += LANES
            if channel < w.channels:
                pool_window(kind, &w, corner, at, channel, w.channels - channel)
            at += w.channels


cdef inline void pool_image(PoolingPass kind, Windows w, Py_ssize_t image) noexcept nogil:
    if w.size_y == 2 and w.size_x == 2:
        w.size_y = w.size_x = 2  # constants, which unroll the loops over a window
        walk_windows(kind, w, image)
    else:
        walk_windows(kind, w, image)


cdef void pool_images(void* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const Windows* w = <Windows*>job
    cdef Py_ssize_t image
    # The last image first: the layer before has left it in the cache.
    for image in reversed(range(start, stop)):
        if w.kind == POOL:
            pool_image(POOL, w[0], image)
            continue
        if w.kind == UNPOOL:
            pool_image(UNPOOL, w[0], image)
        else:
            pool_image(UNPOOL_THROUGH_NORM, w[0], image)
        fill_spare_pixels(w, image * w.height * w.width * w.channels)


cdef int slide(Windows* w, object window, cnp.ndarray images, cnp.ndarray values, int threads) except -1:
    if sizeof(element) != sizeof(real):  # which leaves the rest out of half precision's modules
        raise TypeError("pooling is of float32 or float64")
    cdef Py_ssize_t count = images.shape[0]
    w.height, w.width, w.channels = images.shape[1], images.shape[2], images.shape[3]
    w.out_height, w.out_width = window.output
    w.size_y, w.size_x = window.size
    w.values = <real*>address(values)
    threads = useful_threads(threads, cnp.PyArray_SIZE(images))
    with nogil:
        share_out(pool_images, w, count, threads)
    return 0


def max_pool(window, images not None, pooled not None, winners, int threads):
    cdef Windows w
    w.kind, w.x, w.winners = POOL, <real*>address(images), <real*>address(winners)
    slide(&w, window, images, pooled, threads)


def max_unpool(window, pooled not None, winners not None, images not None, int threads):
    cdef Windows w
    w.kind, w.dx, w.winners = UNPOOL, <real*>address(images), <real*>address(winners)
    slide(&w, window, images, pooled, threads)


def unpool_through_norm(
    window, x not None, coefficients not None, bint relu, dy not None, dx not None, int threads
):
    cdef Windows w
    w.kind, w.x, w.dx = UNPOOL_THROUGH_NORM, <real*>address(x), <real*>address(dx)
    w.coefficients, w.relu = <real*>address(coefficients), relu
    slide(&w, window, x, dy, threads)
