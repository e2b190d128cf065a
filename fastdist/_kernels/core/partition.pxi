# Who gets which examples.

from libc.stdint cimport int64_t, uint64_t


def batch_sizes(int64_t examples, cnp.npy_intp parts, int64_t rotation):
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(1, &parts, cnp.NPY_INT64, False)
    cdef int64_t* sizes = <int64_t*>address(result)
    cdef int64_t part
    with nogil:
        for part in range(parts):
            sizes[part] = examples // parts + ((part + rotation) % parts < examples % parts)
    return result


cdef inline uint64_t next_random(uint64_t* state) noexcept nogil:
    """SplitMix64 (Steele, Lea and Flood, 2014)."""
    state[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t z = state[0]
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)


def permutation(cnp.npy_intp size, uint64_t seed, uint64_t epoch):
    # Resumed runs rely on this order, so it must never change.
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(1, &size, cnp.NPY_INT64, False)
    cdef int64_t* order = <int64_t*>address(result)
    cdef uint64_t i, j, state = next_random(&seed) ^ epoch
    state = next_random(&state)
    with nogil:
        for i in range(<uint64_t>size):
            j = next_random(&state) % (i + 1)
            order[i] = i
            order[i], order[j] = order[j], order[i]
    return result
