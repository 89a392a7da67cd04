"""The ROCm plugin. All that it shares with CUDA is in hal_cupy."""
