# 3×3 convolutions by Winograd's F(2×2, 3×3), as Lavin and Gray (2016) use it: 16 products for each 2×2
# square of outputs, in place of 36. _backend/winograd.py transforms the weights.

from libc.stdlib cimport calloc, free
from libc.string cimport memset

cdef enum:
    POINTS = 16  # of a transformed square
    BLOCK = 16  # channels. Every layer here has whole blocks
    SQUARES = 48  # transformed at a time
    # Transformed squares lie as (blocks, POINTS + 1, SQUARES, BLOCK), so that a tile's values and a square's
    # points are at constant offsets from one address. A spare block keeps the points out of each other's
    # cache sets.
    POINT_PITCH = (SQUARES + 1) * BLOCK
    BLOCK_PITCH = (POINTS + 1) * POINT_PITCH


cdef struct Images:
    real* pixels
    Py_ssize_t height, width, channels, top, left


cdef struct Winograd:
    Images x, y  # the latter is dy, for a weight gradient
    Py_ssize_t across, of_image, squares
    const real* weights  # (POINTS, x's channels, y's)
    const Py_ssize_t* edges
    real* table
    real* scratch
    Py_ssize_t scratch_each


cdef struct Strip:
    # Squares that lie side by side in an image.
    Py_ssize_t image, y, x, squares


cdef struct Scratch:
    real* of_x
    real* of_y
    real* zeros  # stands in for a row of padding
    real* unwanted  # and this, for outputs past the edge
    real* sums  # (POINTS, x's channels, y's)


cdef struct Ahead:
    # The pixels that the next transforms will touch, which the products fetch a few lines at a time.
    const real* x
    const real* y
    Py_ssize_t x_step, y_step


cdef struct Factor:
    # Of a tile. The second of two vectors is `beside` the first.
    real* values
    Py_ssize_t step, beside


cdef inline real* channel_of(real* points, Py_ssize_t point, size_t channel) noexcept nogil:
    return points + point * POINT_PITCH + channel // BLOCK * BLOCK_PITCH + channel % BLOCK


cdef inline Py_ssize_t line_of(Images images) noexcept nogil:
    return images.width * images.channels


cdef Scratch own_scratch(const Winograd* w) noexcept nogil:
    cdef Scratch s
    s.zeros = w.scratch + current_part * w.scratch_each
    s.unwanted = s.zeros + line_of(w.x) + line_of(w.y)
    s.of_y = s.unwanted + line_of(w.y)
    # In a convolution each point's products replace the point before, whose lines are still in the cache.
    s.of_x = channel_of(s.of_y, 1, 0 if w.table == NULL else w.y.channels)
    s.sums = channel_of(s.of_y, 0, w.x.channels + w.y.channels)
    return s


cdef inline Strip strip_at(const Winograd* w, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    cdef Py_ssize_t within = first % w.of_image, column = within % w.across
    cdef Py_ssize_t squares = min(w.across - column, stop - first)
    return Strip(first // w.of_image, within // w.across * 2, column * 2, squares)


cdef inline void find_rows(Images images, Strip strip, int side, real* outside, real** rows) noexcept nogil:
    cdef Py_ssize_t y
    cdef int i
    for i in range(side):
        y = strip.y + i - images.top
        rows[i] = images.pixels + (strip.image * images.height + y) * line_of(images)
        if <size_t>y >= <size_t>images.height:
            rows[i] = outside


cdef inline void mix(int side, vec* v, int step) noexcept nogil:
    """Four points, from four inputs or from two gradients. The latter is the transpose of `unmix`."""
    cdef vec c, d, a = v[0], b = v[step]
    if side == 4:
        c, d = v[2 * step], v[3 * step]
        v[0], v[step], v[2 * step], v[3 * step] = a - c, b + c, c - b, b - d
    else:
        v[step], v[2 * step], v[3 * step] = a + b, a - b, splat(0) - b


cdef inline void unmix(vec* v, int step) noexcept nogil:
    """Two outputs from four points."""
    v[0] = v[0] + v[step] + v[2 * step]
    v[step] = v[step] - v[2 * step] - v[3 * step]


cdef inline void to_weights(vec* v, int step) noexcept nogil:
    """Three weights' gradients from those of four points."""
    cdef vec mean = (v[step] + v[2 * step]) * splat(0.5), gap = (v[step] - v[2 * step]) * splat(0.5)
    v[0], v[step], v[2 * step] = v[0] + mean, gap, mean + v[3 * step]


cdef inline void load_column(
    Images images, int side, real** rows, Py_ssize_t x, Py_ssize_t channel, vec* v
) noexcept nogil:
    """Set every fourth of `v` to the points of one column of a square."""
    cdef Py_ssize_t at = x * images.channels + channel
    cdef int i
    for i in range(4):
        v[4 * i] = splat(0)
    if <size_t>x < <size_t>images.width:
        for i in range(side):
            v[4 * i] = load_real(rows[i] + at, LANES)
        mix(side, v, 4)


cdef inline void transform(
    const Winograd* w, Images images, int side, Py_ssize_t first, Py_ssize_t stop, real* zeros, real* points
) noexcept nogil:
    """Of squares of 4×4 inputs, which share two columns with the next, or of 2×2 gradients of outputs."""
    cdef Strip strip
    cdef real* rows[4]
    cdef real* target
    cdef vec columns[POINTS]
    cdef vec v[4]
    cdef Py_ssize_t x, c
    cdef int i, j
    while first < stop:
        strip = strip_at(w, first, stop)
        find_rows(images, strip, side, zeros, rows)
        for c from 0 <= c < images.channels by LANES:
            x, target = strip.x - images.left, channel_of(points, 0, c)
            for j in range(side - 2):
                load_column(images, side, rows, x + j, c, columns + j)
            for _ in range(strip.squares):
                for j in range(side - 2, side):
                    load_column(images, side, rows, x + j, c, columns + j)
                for i in range(4):
                    for j in range(side):
                        v[j] = columns[4 * i + j]
                    mix(side, v, 1)
                    for j in range(4):
                        store_real(target + (4 * i + j) * POINT_PITCH, v[j], LANES)
                    for j in range(side - 2):
                        columns[4 * i + j] = columns[4 * i + j + 2]
                x, target = x + 2, target + BLOCK
        first, points = first + strip.squares, points + strip.squares * BLOCK


cdef void_not_inlined transform_inputs(
    const Winograd* w, Scratch s, Py_ssize_t first, Py_ssize_t stop
) noexcept nogil:
    transform(w, w.x, 4, first, stop, s.zeros, s.of_x)


cdef void_not_inlined store_outputs(
    const Winograd* w, Scratch s, Py_ssize_t first, Py_ssize_t stop
) noexcept nogil:
    cdef Images images = w.y
    cdef Strip strip
    cdef real* rows[2]
    cdef real* source
    cdef vec v[POINTS]
    cdef Py_ssize_t x, c, at
    cdef int i, j
    while first < stop:
        strip = strip_at(w, first, stop)
        find_rows(images, strip, 2, s.unwanted, rows)
        for c from 0 <= c < images.channels by LANES:
            x, source = strip.x, channel_of(s.of_y, 0, c)
            for _ in range(strip.squares):
                for i in range(4):
                    for j in range(4):
                        v[4 * i + j] = load_real(source + (4 * i + j) * POINT_PITCH, LANES)
                    unmix(v + 4 * i, 1)
                for j in range(2):
                    unmix(v + j, 4)
                    at = (x + j) * images.channels + c
                    if j == 0 or x + j < images.width:
                        for i in range(2):
                            store_real(rows[i] + at, v[4 * i + j], LANES)
                x, source = x + 2, source + BLOCK
        first, s.of_y = first + strip.squares, s.of_y + strip.squares * BLOCK


cdef inline void multiply_points(
    int height, int vectors, bint of_weights, Factor a, Factor b, Factor c, Py_ssize_t terms
) noexcept nogil:
    """A tile of outputs, whose rows are squares. Or one to add to the sums, with squares as terms."""
    cdef Pair sums[2 * TILE_ROWS]
    cdef vec value, left, right
    cdef Py_ssize_t term
    cdef int r
    for r in range(height):
        sums[r].first = sums[r].second = splat(0)
    for term in range(1, terms + 1):
        left, right = load_real(b.values, LANES), load_real(b.values + (vectors - 1) * b.beside, LANES)
        for r in range(height):
            value = splat(a.values[r if of_weights else r * BLOCK])
            sums[r].first = multiply_add(value, left, sums[r].first)
            if vectors == 2:
                sums[r].second = multiply_add(value, right, sums[r].second)
        a.values, b.values = a.values + a.step, b.values + b.step
        if not of_weights and term % BLOCK == 0:
            a.values += BLOCK_PITCH - BLOCK
    for r in range(height):
        deliver(c.values + r * c.step, sums[r].first, LANES, of_weights)
        if vectors == 2:
            deliver(c.values + r * c.step + c.beside, sums[r].second, LANES, of_weights)


cdef inline Factor columns_of(real* points, Py_ssize_t point, Py_ssize_t channel) noexcept nogil:
    return Factor(channel_of(points, point, channel), BLOCK, LANES if LANES < BLOCK else BLOCK_PITCH)


cdef inline Ahead ahead_of(
    const Winograd* w, Py_ssize_t x_square, Py_ssize_t y_square, Py_ssize_t count, Py_ssize_t tiles
) noexcept nogil:
    cdef Py_ssize_t x_each = w.x.height * line_of(w.x), y_each = w.y.height * line_of(w.y)
    return Ahead(
        w.x.pixels + x_square * x_each // w.of_image + 2 * line_of(w.x),
        w.y.pixels + y_square * y_each // w.of_image + line_of(w.y),
        divide_up(count * x_each, w.of_image * tiles),
        divide_up(count * y_each, w.of_image * tiles),
    )


cdef inline void fetch(Ahead* ahead) noexcept nogil:
    cdef Py_ssize_t i
    for i from 0 <= i < ahead.x_step by LINE:
        prefetch_far(ahead.x + i)
    for i from 0 <= i < ahead.y_step by LINE:
        prefetch_far(ahead.y + i)
    ahead.x, ahead.y = ahead.x + ahead.x_step, ahead.y + ahead.y_step


cdef void_not_inlined multiply_by_weights(
    const Winograd* w, Scratch s, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t point, column, inputs = w.x.channels, outputs = w.y.channels
    cdef Py_ssize_t tiles = POINTS * divide_up(outputs, 2 * LANES) * divide_up(count, TILE_ROWS)
    cdef Ahead ahead = ahead_of(w, first + count, first, count, tiles)
    cdef Factor a, b, c
    for point in range(POINTS):
        for column from 0 <= column < outputs by 2 * LANES:
            a = Factor(channel_of(s.of_x, point, 0), 1, 0)
            b = Factor(<real*>w.weights + point * inputs * outputs + column, outputs, LANES)
            c = columns_of(s.of_y, point, column)
            for _ in range(divide_up(count, TILE_ROWS)):
                fetch(&ahead)
                if LANES == BLOCK and column + LANES == outputs:
                    multiply_points(TILE_ROWS, 1, False, a, b, c, inputs)
                else:
                    multiply_points(TILE_ROWS, 2, False, a, b, c, inputs)
                a.values, c.values = a.values + TILE_ROWS * BLOCK, c.values + TILE_ROWS * BLOCK


cdef void_not_inlined add_to_sums(
    const Winograd* w, Scratch s, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t point, column, row, inputs = w.x.channels, outputs = w.y.channels
    cdef Py_ssize_t tiles = POINTS * inputs * outputs // (2 * LANES * LOW_TILE_ROWS)
    cdef Ahead ahead = ahead_of(w, first + count, first + count, count, tiles)
    cdef Factor a, b, c
    for point in range(POINTS):
        for column from 0 <= column < outputs by 2 * LANES:
            b, row = columns_of(s.of_y, point, column), 0
            while row < inputs:
                fetch(&ahead)
                a = Factor(channel_of(s.of_x, point, row), BLOCK, 0)
                c = Factor(s.sums + (point * inputs + row) * outputs + column, outputs, LANES)
                if LANES == BLOCK and column + LANES == outputs:
                    multiply_points(2 * LOW_TILE_ROWS, 1, True, a, b, c, count)
                    row += 2 * LOW_TILE_ROWS
                else:
                    multiply_points(LOW_TILE_ROWS, 2, True, a, b, c, count)
                    row += LOW_TILE_ROWS


cdef void store_gradient(const real* sums, Py_ssize_t size, real* gradient) noexcept nogil:
    cdef vec v[POINTS]
    cdef Py_ssize_t at
    cdef int i, j
    for at from 0 <= at < size by LANES:
        for i in range(4):
            for j in range(4):
                v[4 * i + j] = load_real(sums + (4 * i + j) * size + at, LANES)
            to_weights(v + 4 * i, 1)
        for j in range(3):
            to_weights(v + j, 4)
            for i in range(3):
                store_real(gradient + (3 * i + j) * size + at, v[4 * i + j], LANES)


cdef void convolve_squares(void* argument, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const Winograd* w = <Winograd*>argument
    cdef Scratch s = own_scratch(w)
    cdef Py_ssize_t turn, first, count
    for turn in range(start, stop):
        first = turn * SQUARES
        count = min(<Py_ssize_t>SQUARES, w.squares - first)
        transform_inputs(w, s, first, first + count)
        multiply_by_weights(w, s, first, count)
        store_outputs(w, s, first, first + count)


cdef void differentiate_runs(void* argument, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef const Winograd* w = <Winograd*>argument
    cdef Scratch s = own_scratch(w)
    cdef Py_ssize_t run, first, last, count, size = w.x.channels * w.y.channels
    for run in range(start, stop):
        memset(s.sums, 0, POINTS * size * sizeof(real))
        first, last = w.edges[run] * w.of_image, w.edges[run + 1] * w.of_image
        while first < last:
            count = divide_up(last - first, divide_up(last - first, SQUARES))
            transform_inputs(w, s, first, first + count)
            transform(w, w.y, 2, first, first + count, s.zeros, s.of_y)
            add_to_sums(w, s, first, count)
            first += count
        store_gradient(s.sums, size, w.table + run * (1 + 9 * size) + 1)


cdef int run_winograd(
    Winograd* w, Work work, Py_ssize_t items, cnp.ndarray x, cnp.ndarray y, padding, int threads
) except -1:
    if sizeof(element) != sizeof(real):
        raise TypeError("convolutions are of float32 or float64")
    w.x = Images(<real*>address(x), x.shape[1], x.shape[2], x.shape[3], padding[0], padding[1])
    w.y = Images(<real*>address(y), y.shape[1], y.shape[2], y.shape[3], 0, 0)
    w.scratch_each = (w.x.channels + w.y.channels) // BLOCK * BLOCK_PITCH
    w.scratch_each += line_of(w.x) + 2 * line_of(w.y)
    w.scratch_each += POINTS * w.x.channels * w.y.channels * (w.table != NULL)
    threads = useful_threads(threads, cnp.PyArray_SIZE(y) * w.x.channels // 8)
    cdef char* memory = <char*>calloc(threads * w.scratch_each + LINE, sizeof(real))
    if memory == NULL:
        raise MemoryError(f"no memory for a convolution of {w.x.channels} channels")
    w.scratch = <real*>(memory + (0 - <size_t>memory) % 64)
    with nogil:
        share_out(work, w, items, threads)
    free(memory)
    return 0


cdef Winograd squares_of(cnp.ndarray y) noexcept:
    cdef Winograd w
    w.across, w.table = divide_up(y.shape[2], 2), NULL
    w.of_image = w.across * divide_up(y.shape[1], 2)
    w.squares = y.shape[0] * w.of_image
    return w


def winograd(
    cnp.ndarray x not None, cnp.ndarray weights not None, cnp.ndarray y not None, padding, int threads
):
    cdef Winograd w = squares_of(y)
    w.weights = <real*>address(weights)
    run_winograd(&w, convolve_squares, divide_up(w.squares, SQUARES), x, y, padding, threads)


def winograd_gradients(
    cnp.ndarray x not None, cnp.ndarray dy not None, cnp.ndarray edges not None, cnp.ndarray table not None,
    padding, int threads,
):
    cdef Winograd w = squares_of(dy)
    w.edges, w.table = <Py_ssize_t*>address(edges), <real*>address(table)
    run_winograd(&w, differentiate_runs, table.shape[0], x, dy, padding, threads)
