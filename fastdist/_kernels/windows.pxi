# Sliding windows over channels-last images: im2col, its transpose, and max pooling.

from libc.string cimport memset


cdef struct Windows:
    Py_ssize_t height, width, channels, out_height, out_width
    Py_ssize_t size_y, size_x, stride_y, stride_x, pad_y, pad_x
    real* images  # (n, height, width, channels)
    real* values  # (n, out_height, out_width, ...): the patches, or the pooled values
    real* winners  # pooling only: which place in its window each value came from


cdef inline void move_values(real* target, const real* source, Py_ssize_t n, bint add) noexcept nogil:
    cdef Py_ssize_t i = 0
    while i + LANES <= n:
        move_vector(target + i, source + i, LANES, add)
        i += LANES
    if i < n:
        move_vector(target + i, source + i, n - i, add)


cdef inline void move_vector(real* target, const real* source, Py_ssize_t n, bint add) noexcept nogil:
    prefetch(source, 1024)
    store_real(target, load_real(source, n) + load_real(target, n) if add else load_real(source, n), n)


cdef inline void move_line(real* patch, real* pixels, Py_ssize_t n, bint transposed) noexcept nogil:
    if transposed:
        move_values(pixels, patch, n, True)
    else:
        move_values(patch, pixels, n, False)


cdef inline void walk_line(Windows w, real* patch, real* row, bint transposed) noexcept nogil:
    """One line of each window in a row of them. `row` is the image's, or NULL in the padding."""
    cdef Py_ssize_t ox, x, first, stop, line = w.size_x * w.channels
    for ox in range(w.out_width):
        x = ox * w.stride_x - w.pad_x
        if row != NULL and 0 <= x <= w.width - w.size_x:
            move_line(patch, row + x * w.channels, line, transposed)
        else:
            if not transposed:
                memset(patch, 0, line * sizeof(real))
            first, stop = max(0, -x) * w.channels, min(w.size_x, w.width - x) * w.channels
            if row != NULL and first < stop:
                move_line(patch + first, row + (x * w.channels + first), stop - first, transposed)
        patch += w.size_y * line


cdef inline void walk_patches(Windows w, Py_ssize_t image, bint transposed) noexcept nogil:
    """Copy an image into its patches or, transposed, add the patches up into the image."""
    cdef Py_ssize_t oy, ky, y, line = w.size_x * w.channels, pitch = w.width * w.channels
    cdef real* pixels = w.images + image * w.height * pitch
    cdef real* patches = w.values + image * w.out_height * w.out_width * w.size_y * line
    if transposed:
        memset(pixels, 0, w.height * pitch * sizeof(real))
    for oy in range(w.out_height):
        for ky in range(w.size_y):
            y = oy * w.stride_y - w.pad_y + ky
            walk_line(w, patches + ky * line, pixels + y * pitch if 0 <= y < w.height else NULL, transposed)
        patches += w.out_width * w.size_y * line


cdef void im2col_range(void* windows, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t image
    for image in range(start, stop):
        walk_patches((<Windows*>windows)[0], image, False)


cdef void col2im_range(void* windows, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t image
    for image in range(start, stop):
        walk_patches((<Windows*>windows)[0], image, True)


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
    w.stride_y, w.stride_x = window.stride
    w.pad_y, w.pad_x = window.padding
    w.images, w.values, w.winners = <real*>address(images), <real*>address(values), <real*>address(winners)
    threads = useful_threads(threads, max(cnp.PyArray_SIZE(images), cnp.PyArray_SIZE(values)))
    with nogil:
        share_out(work, &w, count, threads)
    return 0


def im2col(window, images not None, patches not None, int threads):
    slide(im2col_range, window, images, patches, None, threads)


def col2im(window, patches not None, images not None, int threads):
    slide(col2im_range, window, images, patches, None, threads)


def max_pool(window, images not None, pooled not None, winners not None, int threads):
    slide(pool_range, window, images, pooled, winners, threads)


def max_unpool(window, pooled not None, winners not None, images not None, int threads):
    slide(unpool_range, window, images, pooled, winners, threads)
