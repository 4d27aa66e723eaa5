"""The denoising stage of a diffusers pipeline, with Cache-DiT or breakable CUDA graphs."""

from .stage import DenoisingStage, RequestStats

__all__ = ["DenoisingStage", "RequestStats"]
