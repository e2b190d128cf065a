# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The kernels that are the same on every CPU. The vectorised ones are in _kernels/vector.pyx."""

include "_kernels/arrays.pxi"
include "_kernels/cpu.pxi"
include "_kernels/allocate.pxi"
include "_kernels/partition.pxi"
include "_kernels/merge.pxi"
include "_kernels/add.pxi"
include "_kernels/gate.pxi"
include "_kernels/reduce.pxi"
