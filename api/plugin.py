"""The types that a plug-in's kernels take and give. docs/plugins.md has their signatures."""

# ruff: noqa: F403
from .ops import definitions
from .ops.definitions import *
from .ops.op import Bound
from .reference.formats.kv_formats import KvFormat
from .reference.formats.kv_layout import KvLayout
from .reference.formats.latent_layout import LatentLayout
from .reference.formats.weight_formats import QuantizedWeight, Weight, WeightFormat, values_of
from .reference.ops.activation import ClampedSwiGLU
from .reference.ops.route import Grouping
from .reference.ops.sample import Logprob, SampleOutput
from .reference.sampling.sample_row import SampleRow

__all__ = [
    "Bound",
    "ClampedSwiGLU",
    "Grouping",
    "KvFormat",
    "KvLayout",
    "LatentLayout",
    "Logprob",
    "QuantizedWeight",
    "SampleOutput",
    "SampleRow",
    "Weight",
    "WeightFormat",
    "values_of",
]
__all__ += [c.__name__ for op in definitions.DEFINITIONS.values() for c in (op.spec, op.reference)]
