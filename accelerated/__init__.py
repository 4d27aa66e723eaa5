"""The fast twins of the reference ops. Each package declares its kernels' capabilities."""

from .cpu.kernels import KERNELS as _CPU
from .cuda.kernels import CUBLAS
from .cuda.kernels import KERNELS as _CUDA
from .triton.kernels import KERNELS as _TRITON

KERNELS = (*_CPU, *_TRITON, *_CUDA, CUBLAS)
