"""The CUDA C++ kernels, which lay out the KV cache, and CUDA graphs."""
