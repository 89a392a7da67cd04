"""The CUDA plugin. All that it shares with ROCm is in hal_cupy."""
