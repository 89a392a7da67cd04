"""The CPU plugin: NumPy memory, and Numba kernels on the shared thread pool."""
