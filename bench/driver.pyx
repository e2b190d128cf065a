# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Batch norm's four passes one at a time, with no checks or allocation around them, and the cores' peak."""

include "arrays.pxi"
include "vector/simd.pxi"
include "vector/parallel.pxi"
include "vector/workspace.pxi"
include "vector/batch_norm/passes.pxi"

import numpy as np

cdef enum:
    CHAINS = 3 * REGISTERS // 4  # enough to hide the latency of a multiply-add
    TURNS = 1000000


cdef void multiply_and_add(void* results, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef vec sums[CHAINS]
    cdef vec factor = splat((<real*>results)[start])
    cdef int chain
    for chain in range(CHAINS):
        sums[chain] = splat(chain)
    for _ in range(TURNS):
        for chain in range(CHAINS):
            sums[chain] = multiply_add(factor, factor, sums[chain])
    for chain in range(1, CHAINS):
        sums[0] = sums[0] + sums[chain]
    (<real*>results)[start] = sum_lanes(sums[0])


def spin(int threads):
    """Do nothing but multiply-adds in registers, and return the number of operations."""
    cdef cnp.ndarray results = np.ones(threads, np.float32)
    share_out(multiply_and_add, address(results), threads, threads)
    return 2.0 * threads * TURNS * CHAINS * LANES


cdef class Passes:
    """x, dy and out are float32 and (outer, channels, inner). Each pass needs those before it to have run."""

    cdef Problem problem
    cdef int threads
    cdef cnp.ndarray x, dy, out, statistics, sums, scratch

    def __init__(self, cnp.ndarray x, cnp.ndarray dy, cnp.ndarray out, double epsilon, int threads):
        cdef Problem* p = &self.problem
        outer, channels, inner = np.shape(x)
        for array in (x, dy, out):
            if array.dtype != np.float32 or np.shape(array) != np.shape(x) or not array.flags.c_contiguous:
                raise ValueError("x, dy and out must be contiguous float32 arrays of one shape")
        p.job.tiling = plan_tiles(outer, channels, inner, False)
        self.x, self.dy, self.out, self.threads = x, dy, out, threads
        self.statistics, self.sums = np.zeros((3, channels)), np.zeros((2, channels))
        self.scratch = np.empty(scratch_bytes(&p.job.tiling), np.uint8)
        p.epsilon = epsilon
        p.statistics, p.gradient_sums = <double*>address(self.statistics), <double*>address(self.sums)
        p.job.arrays.x, p.job.arrays.dy = <element*>address(x), <element*>address(dy)
        p.job.arrays.out = <element*>address(out)

    cdef void run(self, bint backward, bint write) except *:
        cdef void* scratch = address(self.scratch)
        self.problem.job.workspace = reserve_workspace(self.threads)
        self.problem.backward, self.problem.sum, self.problem.write = backward, not write, write
        with nogil:
            solve(&self.problem, scratch, self.threads)

    def moments(self):
        self.run(False, False)
        return self.statistics

    def normalize(self):
        self.run(False, True)
        return self.out

    def gradient_sums(self):
        self.run(True, False)
        return self.sums

    def input_gradient(self):
        self.run(True, True)
        return self.out
