from ...reference.ops.experts import UngatedExpertsSpec
from ..op import Op
from .experts import ExpertsKernel, ExpertsOp

__all__ = ["UngatedExpertsKernel", "UngatedExpertsSpec"]


class UngatedExpertsKernel(ExpertsKernel):
    """Its methods are those of `ExpertsKernel`, with no "gate" part, and no gate in a bias."""

    spec: UngatedExpertsSpec


class UngatedExpertsOp(ExpertsOp, Op):
    reference = UngatedExpertsKernel
