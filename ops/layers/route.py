import functools
import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ...reference.ops.route import Grouping, RouteSpec
from .. import checks
from ..catalog import default_backend, select
from ..definitions import RouteKernel
from .tracing import OPS, custom_op, traced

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
    if torch.compiler.is_compiling():
        tensors = traced(hidden_states, gating_output, e_score_correction_bias)
        groups = num_expert_group, topk_group, scoring_func, routed_scaling_factor
        weights, ids = OPS.grouped_topk(*tensors, topk, renormalize, *groups, backend)
        return weights, ids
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
    weights, ids = _results(logits, spec.top_k)
    kernel.bind(logits.float().contiguous(), ids, weights, bias)()
    return weights, ids


@custom_op(
    "grouped_topk(Tensor? hidden, Tensor logits, Tensor? bias, SymInt topk, bool renormalize,"
    " SymInt groups, SymInt top_groups, str scoring, float scale, str backend) -> (Tensor, Tensor)",
    lambda hidden, logits, bias, topk, *_: _results(logits, topk),
)
def _grouped_topk(
    hidden: Tensor | None, logits: Tensor, bias: Tensor | None, *settings: Any
) -> tuple[Tensor, Tensor]:
    *routing, backend = settings
    named: dict[str, Any] = {"e_score_correction_bias": bias, "backend": backend}
    return grouped_topk(hidden, logits, *routing, **named)


def _results(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty(logits.shape[0], top_k, dtype=torch.float32)
    return weights, torch.empty_like(weights, dtype=torch.int32)


@functools.lru_cache(maxsize=64)
def _kernel(spec: RouteSpec, device: torch.device, backend: str, _default: str) -> RouteKernel:
    kernel: RouteKernel = select(spec, device, backend).require().factory(spec, device)
    return kernel
