"""What the Numba kernels are written with, and how they are launched."""
