"""Builds, loads and calls the two native libraries: the CPU's C++, and CUDA."""
