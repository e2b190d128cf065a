# Python's way into batch norm. The caller has checked every shape, dtype and layout.

from libc.stdlib cimport free, malloc
from libc.string cimport memset

include "passes.pxi"
include "grains.pxi"


cdef cnp.ndarray as_float64(object array):
    if array is None:
        return None
    return cnp.PyArray_FROM_OTF(array, cnp.NPY_FLOAT64, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)


cdef cnp.ndarray zero_rows(Py_ssize_t rows, Py_ssize_t channels):
    cdef cnp.npy_intp shape[2]
    shape[0], shape[1] = rows, channels
    return cnp.PyArray_ZEROS(2, shape, cnp.NPY_FLOAT64, False)


cdef void* scratch_for(const Problem* p, size_t size) except NULL:
    cdef void* scratch = malloc(size)
    if scratch == NULL:
        raise MemoryError(f"no memory for the sums of {p.job.tiling.channels} channels")
    return scratch


cdef int run_grains(Problem* p, cnp.ndarray edges, cnp.ndarray table, int threads) except -1:
    cdef Py_ssize_t grain, count = table.shape[0]
    cdef Grains grains = Grains(p[0], <Py_ssize_t*>address(edges), <double*>address(table), NULL, 64, 1)
    cdef Tiling t
    for grain in range(count):
        t = tiles_of_grain(&grains, grain)
        grains.scratch_each = max(grains.scratch_each, scratch_bytes(&t))
    if count < threads:
        grains.threads_each, threads = threads, 1
    grains.scratch = <char*>scratch_for(p, grains.scratch_each * threads)
    with nogil:
        share_out(sum_grains, &grains, count, threads)
    free(grains.scratch)
    return 0


cdef int run_problem(
    Problem* p, object operands, int threads, cnp.ndarray edges=None, cnp.ndarray table=None
) except -1:
    cdef Py_ssize_t outer, channels, inner
    cdef cnp.ndarray gamma = as_float64(operands.gamma), beta = as_float64(operands.beta)
    cdef void* scratch
    outer, channels, inner = operands.extents
    if outer == 0 or channels == 0 or inner == 0:
        return 0
    p.gamma, p.beta, p.epsilon = <double*>address(gamma), <double*>address(beta), operands.epsilon
    p.job.arrays.x = <element*>address(operands.x)
    p.job.arrays.residual = <element*>address(operands.residual)
    p.job.arrays.relu, p.job.arrays.ceiling = operands.relu, operands.ceiling
    p.job.mask = <uint8_t*>address(operands.mask)
    p.job.tiling = plan_tiles(outer, channels, inner, p.job.mask != NULL)
    threads = useful_threads(threads, outer * channels * inner)
    p.job.workspace = reserve_workspace(threads)
    if edges is not None:
        return run_grains(p, edges, table, threads)
    scratch = scratch_for(p, scratch_bytes(&p.job.tiling))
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


def sum_by_grain(operands, cnp.ndarray statistics, cnp.ndarray dy, cnp.ndarray edges not None, int threads):
    cdef Problem p
    memset(&p, 0, sizeof(p))
    p.backward, p.sum = dy is not None, True
    p.statistics, p.job.arrays.dy = <double*>address(statistics), <element*>address(dy)
    table = zero_rows(edges.shape[0] - 1, 1 + (2 if p.backward else 3) * operands.extents[1])
    run_problem(&p, operands, threads, edges, table)
    return table


def coefficients(operands, cnp.ndarray statistics not None, cnp.ndarray sums):
    cdef cnp.npy_intp shape[2]
    shape[0], shape[1] = COEFFICIENTS, operands.extents[1]
    cdef int number = cnp.NPY_FLOAT32 if sizeof(real) == 4 else cnp.NPY_FLOAT64
    cdef cnp.ndarray table = cnp.PyArray_ZEROS(2, shape, number, False)
    cdef cnp.ndarray gamma = as_float64(operands.gamma), beta = as_float64(operands.beta)
    cdef cnp.ndarray inverse_deviation = zero_rows(1, shape[1])
    cdef Span span = Span(0, 0, 0, shape[1], 1)
    cdef Problem p
    p.gamma, p.beta, p.epsilon = <double*>address(gamma), <double*>address(beta), operands.epsilon
    p.statistics, p.gradient_sums = <double*>address(statistics), <double*>address(sums)
    p.job.tiling.channels, p.job.coefficients = shape[1], <real*>address(table)
    set_forward_coefficients(&p, span, <double*>address(inverse_deviation))
    if sums is not None:
        set_backward_coefficients(&p, span, <double*>address(inverse_deviation))
    return table
