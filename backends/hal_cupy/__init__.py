"""What the CUDA and ROCm plugins share: all that goes through CuPy."""
