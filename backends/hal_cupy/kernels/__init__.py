"""The copies, the compiler of the shared kernels, and users' kernels."""
