"""Where CUDA differs from the CPU: its API, kernels, dtypes and limits."""
