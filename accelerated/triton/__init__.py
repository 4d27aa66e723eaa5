"""The Triton kernels. Only `kernels` may be imported up front: it does not import triton."""
