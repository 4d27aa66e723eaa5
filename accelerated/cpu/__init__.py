"""C++ kernels for the CPU: one source, compiled for each tier and called through ctypes."""
