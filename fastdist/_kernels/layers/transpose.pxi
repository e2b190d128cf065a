# Transposing in registers: for packing weights, and for moving pictures' channels first or last.

cdef extern from "layers/transpose.h" nogil:
    void transpose_vectors(vec* rows)

cdef enum:
    STRIP = 1024  # pixels of a picture that a thread takes
    HOP = 2 * LINE  # and of those, between two prefetches


cdef inline void transpose_square(
    const real* source, Py_ssize_t source_pitch, real* target, Py_ssize_t target_pitch,
    Py_ssize_t rows, Py_ssize_t columns,
) noexcept nogil:
    cdef vec v[LANES]
    cdef int i
    for i in range(LANES):
        v[i] = load_real(source + i * source_pitch, columns) if i < rows else splat(0)
    transpose_vectors(v)
    for i in range(LANES):
        if i < columns:
            store_real(target + i * target_pitch, v[i], rows)


cdef void_not_inlined transpose_block(
    const real* source, Py_ssize_t source_pitch, real* target, Py_ssize_t target_pitch,
    Py_ssize_t rows, Py_ssize_t columns,
) noexcept nogil:
    """Set target[j, i] to source[i, j]. It follows a vector's worth of the source's rows at a time."""
    cdef Py_ssize_t i, j, height, width
    cdef const real* here
    cdef real* there
    for i from 0 <= i < rows by LANES:
        height = min(rows - i, <Py_ssize_t>LANES)
        for j from 0 <= j < columns by LANES:
            width = min(columns - j, <Py_ssize_t>LANES)
            here, there = source + i * source_pitch + j, target + j * target_pitch + i
            if height == LANES and width == LANES:
                transpose_square(here, source_pitch, there, target_pitch, LANES, LANES)
            elif height == LANES:
                transpose_square(here, source_pitch, there, target_pitch, LANES, width)
            else:
                transpose_square(here, source_pitch, there, target_pitch, height, width)


cdef struct Transposition:
    # Between planes of (channels, pixels) and pictures of (pixels, channels).
    real* planes
    real* pictures
    bint from_planes
    Py_ssize_t channels, pixels
    Py_ssize_t planes_step, channel_step, pictures_step, pixel_step


cdef void transpose_strips(void* job, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """It follows a few planes at a time in long runs, since they are the side that is not in a cache."""
    cdef const Transposition* t = <Transposition*>job
    cdef Py_ssize_t item, first, end, channel, channels, pixel, pixels, i, strips = divide_up(t.pixels, STRIP)
    cdef real* planar
    cdef real* mixed
    for item in range(start, stop):
        first = item % strips * STRIP
        end = min(first + STRIP, t.pixels)
        for channel from 0 <= channel < t.channels by LINE:
            channels = min(t.channels - channel, <Py_ssize_t>LINE)
            for pixel from first <= pixel < end by HOP:
                pixels = min(end - pixel, <Py_ssize_t>HOP)
                planar = t.planes + item // strips * t.planes_step + channel * t.channel_step + pixel
                mixed = t.pictures + item // strips * t.pictures_step + pixel * t.pixel_step + channel
                if pixel + 3 * HOP < end:
                    for i in range(channels):
                        prefetch_far(planar + i * t.channel_step + 3 * HOP)
                        prefetch_far(planar + i * t.channel_step + 3 * HOP + LINE)
                if t.from_planes:
                    transpose_block(planar, t.channel_step, mixed, t.pixel_step, channels, pixels)
                else:
                    transpose_block(mixed, t.pixel_step, planar, t.channel_step, pixels, channels)


def transpose(cnp.ndarray planes not None, cnp.ndarray pictures not None, bint from_planes, int threads):
    cdef Transposition t = Transposition(
        <real*>address(planes), <real*>address(pictures), from_planes, planes.shape[1], planes.shape[2],
        step_of(planes, 0), step_of(planes, 1), step_of(pictures, 0), step_of(pictures, 1),
    )
    threads = useful_threads(threads, cnp.PyArray_SIZE(planes))
    with nogil:
        share_out(transpose_strips, &t, planes.shape[0] * divide_up(t.pixels, STRIP), threads)
