"""The Triton kernels. Only `kernels` may be imported up front: the rest import triton."""
