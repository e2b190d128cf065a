"""Batch norm on tensors: eagerly, under autograd, and as operators that a compiler can trace."""
