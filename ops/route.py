import functools
import math
from numbers import Real

import torch
from torch import Tensor

from ..reference.route import Grouping, RouteSpec
from . import checks
from .catalog import default_backend, select
from .interfaces import RouteKernel

_SCORINGS = "softmax", "sigmoid"


def grouped_topk(
    hidden_states: Tensor | None,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    num_expert_group: int = 1,
    topk_group: int = 1,
    scoring_func: str = "softmax",
    routed_scaling_factor: float = 1.0,
    e_score_correction_bias: Tensor | None = None,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """DeepSeek's router: each token's `topk` best experts within its `topk_group` best groups.

    gating_output holds the logits, [tokens, experts], which are read as fp32. The bias, [experts],
    takes part in the choice and not in the weights. Returns fp32 weights and int32 ids, both
    [tokens, topk] and best first; ties go to the lowest id. The arguments are vLLM's, so
    `hidden_states` is there, but only its length is checked, and it may be None.
    """
    logits = checks.floats("gating_output", gating_output, ("tokens", "experts"))
    (tokens, experts), device = logits.shape, logits.device
    if hidden_states is not None:
        checks.floats("hidden_states", hidden_states, (tokens, "hidden"))
    if (bias := e_score_correction_bias) is not None:
        bias = checks.floats("e_score_correction_bias", bias, (experts,), device)
        bias = bias.float().contiguous()
    if renormalize not in (True, False):
        raise ValueError(f"renormalize must be True or False, not {renormalize!r}")
    if scoring_func not in _SCORINGS:
        raise ValueError(f"unknown scoring_func {scoring_func!r}; use {' or '.join(_SCORINGS)}")
    if not isinstance(scale := routed_scaling_factor, Real) or not math.isfinite(scale):
        raise ValueError(f"routed_scaling_factor must be a finite number, not {scale!r}")
    grouping = Grouping(
        checks.positive_int("num_expert_group", num_expert_group),
        checks.positive_int("topk_group", topk_group),
        scoring_func == "sigmoid",
        float(scale),
    )
    spec = RouteSpec(experts, checks.positive_int("topk", topk), bool(renormalize), grouping)
    kernel = _kernel(spec, device, backend, default_backend())
    ids = torch.empty(tokens, spec.top_k, dtype=torch.int32, device=device)
    weights = torch.empty_like(ids, dtype=torch.float32)
    kernel.bind(logits.float().contiguous(), ids, weights, bias)()
    return weights, ids


@functools.lru_cache
def _kernel(spec: RouteSpec, device: torch.device, backend: str, default: str) -> RouteKernel:
    """`default` is only part of the key, as it says what "auto" stands for."""
    kernel: RouteKernel = select(spec, device, backend).require().factory(spec, device)
    return kernel
