"""Convolutions and linear layers on the kernels of _kernels/layers.pyx, over NumPy arrays."""
