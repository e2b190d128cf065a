# Python's way into batch norm. The caller has checked every shape, dtype and layout.

from libc.stdlib cimport free, malloc
from libc.string cimport memset

include "passes.pxi"


cdef cnp.ndarray as_float64(object array):
    if array is None:
        return None
    return cnp.PyArray_FROM_OTF(array, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)


cdef cnp.ndarray zero_rows(Py_ssize_t rows, Py_ssize_t channels):
    cdef cnp.npy_intp shape[2]
    shape[0], shape[1] = rows, channels
    return cnp.PyArray_ZEROS(2, shape, cnp.NPY_FLOAT64, False)


cdef int run_problem(Problem* p, object operands, int threads) except -1:
    cdef Py_ssize_t outer, channels, inner
    cdef cnp.ndarray gamma = as_float64(operands.gamma), beta = as_float64(operands.beta)
    cdef void* scratch
    outer, channels, inner = operands.extents
    if outer == 0 or channels == 0 or inner == 0:
        return 0
    p.gamma, p.beta, p.epsilon = <double*>address(gamma), <double*>address(beta), operands.epsilon
    p.job.arrays.x = <element*>address(operands.x)
    p.job.arrays.residual = <element*>address(operands.residual)
    p.job.arrays.relu = operands.relu
    p.job.mask = <uint8_t*>address(operands.mask)
    p.job.tiling = plan_tiles(outer, channels, inner, p.job.mask != NULL)
    scratch = malloc(scratch_bytes(&p.job.tiling))
    if scratch == NULL:
        raise MemoryError(f"no memory for the sums of {channels} channels")
    with nogil:
        solve(p, scratch, threads)
    free(scratch)
    return 0


def forward(operands, cnp.ndarray statistics, cnp.ndarray y, int threads):
    cdef Problem p
    memset(&p, 0, sizeof(p))
    p.sum, p.write = statistics is None, y is not None
    if p.sum:
        statistics = zero_rows(3, operands.extents[1])
    p.statistics = <double*>address(statistics)
    p.job.arrays.out = <element*>address(y)
    run_problem(&p, operands, threads)
    return statistics


def backward(
    operands, cnp.ndarray statistics not None, cnp.ndarray dy not None,
    cnp.ndarray sums, cnp.ndarray dx, cnp.ndarray dresidual, int threads,
):
    cdef Problem p
    memset(&p, 0, sizeof(p))
    p.backward, p.sum, p.write = True, sums is None, dx is not None
    if p.sum:
        sums = zero_rows(2, operands.extents[1])
    p.statistics, p.gradient_sums = <double*>address(statistics), <double*>address(sums)
    p.job.arrays.dy = <element*>address(dy)
    p.job.arrays.out, p.job.arrays.dresidual = <element*>address(dx), <element*>address(dresidual)
    run_problem(&p, operands, threads)
    return sums
