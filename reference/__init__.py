"""What each op means, in plain PyTorch.

Each module has the op's function and its spec, the description of a call that selection works
from. Arithmetic is in fp32, or in fp64 when the input is fp64; docstrings say where it is rounded.
"""
