# Max pooling of channels-last images.

from libc.string cimport memset


cdef struct Windows:
    Py_ssize_t height, width, channels, out_height, out_width, size_y, size_x
    real* images  # (n, height, width, channels)
    real* values  # (n, out_height, out_width, channels)
    real* winners  # which place in its window each value came from


cdef inline void pool_window(
    Windows w, real* corner, Py_ssize_t at, Py_ssize_t n, bint backward
) noexcept nogil:
    cdef Py_ssize_t ky, kx
    cdef real* pixel
    cdef vec value, place = splat(0)
    cdef vec best = load_real(w.values + at if backward else corner, n)
    cdef vec winner = load_real(w.winners + at, n) if backward else place
    for ky in range(w.size_y):
        for kx in range(w.size_x):
            pixel = corner + (ky * w.width + kx) * w.channels
            prefetch(pixel, w.size_y * w.width * w.channels * sizeof(real))
            if backward:
                store_real(pixel, if_equal(winner, place, best, splat(0)), n)
            else:
                value = load_real(pixel, n)
                winner, best = if_greater(value, best, place, winner), if_greater(value, best, value, best)
            place = place + splat(1)
    if not backward:
        store_real(w.values + at, best, n)
        store_real(w.winners + at, winner, n)


cdef inline void walk_pools(Windows w, Py_ssize_t image, bint backward) noexcept nogil:
    cdef Py_ssize_t oy, ox, c, at = image * w.out_height * w.out_width * w.channels
    cdef real* pixels = w.images + image * w.height * w.width * w.channels
    cdef real* corner
    if backward and (w.height % w.size_y or w.width % w.size_x):
        memset(pixels, 0, w.height * w.width * w.channels * sizeof(real))
    for oy in range(w.out_height):
        for ox in range(w.out_width):
            corner = pixels + (oy * w.size_y * w.width + ox * w.size_x) * w.channels
            c = 0
            while c + LANES <= w.channels:
                pool_window(w, corner + c, at + c, LANES, backward)
                c += LANES
            if c < w.channels:
                pool_window(w, corner + c, at + c, w.channels - c, backward)
            at += w.channels


cdef void pool_range(void* windows, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t image
    for image in range(start, stop):
        walk_pools((<Windows*>windows)[0], image, False)


cdef void unpool_range(void* windows, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t image
    for image in range(start, stop):
        walk_pools((<Windows*>windows)[0], image, True)


cdef int slide(
    Work work, object window, cnp.ndarray images, cnp.ndarray values, cnp.ndarray winners, int threads
) except -1:
    cdef Windows w
    cdef Py_ssize_t count = images.shape[0]
    w.height, w.width, w.channels = images.shape[1], images.shape[2], images.shape[3]
    w.out_height, w.out_width = window.output
    w.size_y, w.size_x = window.size
    w.images, w.values, w.winners = <real*>address(images), <real*>address(values), <real*>address(winners)
    threads = useful_threads(threads, cnp.PyArray_SIZE(images))
    with nogil:
        share_out(work, &w, count, threads)
    return 0


def max_pool(window, images not None, pooled not None, winners not None, int threads):
    slide(pool_range, window, images, pooled, winners, threads)


def max_unpool(window, pooled not None, winners not None, images not None, int threads):
    slide(unpool_range, window, images, pooled, winners, threads)
