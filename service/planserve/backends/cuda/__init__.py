"""CUDA memory, streams, kernels and the hardware JPEG decoder."""
