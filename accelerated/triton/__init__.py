"""The Triton kernels: a module for an op that is one launch, and a folder for each other op.

Only `kernels` may be imported up front: it does not import triton.
"""
