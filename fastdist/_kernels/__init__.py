"""The compiled vector kernels: one module per instruction set and dtype, all built from vector.pyx."""
