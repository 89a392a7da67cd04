"""The OpenCL plugin, through pyopencl."""
