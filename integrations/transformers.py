"""Runs the experts of a transformers model on our kernels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import checks
from ..ops.experts import Experts
from ..reference.activation import SILU, ClampedSwiGLU
from ..reference.experts import experts as reference_experts
from ..registry import UnsupportedError

_NAME, _ATTRIBUTE = "verikern", "_verikern_experts"
_PARAMETERS = "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"
_PROBE_TOLERANCE = 0.05  # between two bf16 computations; another formula is off by far more


def use_experts(model: Any, *, quantization: str | None = None, backend: str = "auto") -> list[str]:
    """Gives every MoE layer of a transformers model an `Experts`, and returns the layers' names.

    If any layer is of a kind that is not implemented, this raises `UnsupportedError` and changes
    nothing. The model keeps its own weights, and `set_experts_implementation` goes back to them.
    """
    from transformers import PreTrainedModel
    from transformers.integrations.moe import ExpertsInterface

    if not isinstance(model, PreTrainedModel):
        raise ValueError(f"model must be a transformers model, not {type(model).__name__}")
    checks.quantization(quantization)
    modules = {name: m for name, m in model.named_modules() if hasattr(m, "_apply_gate")}
    if not modules:
        raise UnsupportedError(f"{type(model).__name__} has no experts that transformers can swap")
    with torch.no_grad():
        described = [_describe(name, module) for name, module in modules.items()]
        layers = [Experts(**d, quantization=quantization, backend=backend) for d in described]
    for module, layer in zip(modules.values(), layers, strict=True):
        setattr(module, _ATTRIBUTE, _Packed(layer, _fingerprint(module)))
    ExpertsInterface.register(_NAME, _forward)
    model.set_experts_implementation(_NAME)
    if any(module.config._experts_implementation != _NAME for module in modules.values()):
        raise UnsupportedError(f"{type(model).__name__} does not let its experts be swapped")
    return list(modules)


@dataclass
class _Packed:
    layer: Experts
    #: Of the weights that the layer is a copy of.
    fingerprint: list[object]


def _forward(module: Any, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    packed: _Packed | None = getattr(module, _ATTRIBUTE, None)
    if packed is None or not (
        torch.compiler.is_compiling() or packed.fingerprint == _fingerprint(module)
    ):
        raise ValueError("the experts' weights are new or have changed; call use_experts again")
    out: Tensor = packed.layer(hidden.to(module.down_proj.dtype), ids, weights).to(hidden.dtype)
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        out = _NoGradient.apply(out, hidden, module.down_proj)  # type: ignore[no-untyped-call]
    return out


class _NoGradient(torch.autograd.Function):
    """Without it, a backward pass would leave the experts out in silence."""

    @staticmethod
    def forward(context: Any, out: Tensor, *sources: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise UnsupportedError("verikern's experts have no gradient; they are for inference")


def _fingerprint(module: nn.Module) -> list[object]:
    """Writing through `.data`, as merging an adapter does, leaves a tensor's version as it was."""
    return [(p.data_ptr(), p.is_inference() or p._version, _spot(p)) for p in module.parameters()]


def _spot(parameter: Tensor) -> bytes:
    """A few values of each expert; as bytes, in which NaN equals itself."""
    first_rows = parameter.detach()[:, 0] if parameter.ndim > 2 else parameter.detach()
    return first_rows[:, :4].float().cpu().numpy().tobytes()


def _describe(name: str, module: Any) -> dict[str, Any]:
    """The arguments of the `Experts` that computes what `module` does."""

    def declined(why: str) -> UnsupportedError:
        return UnsupportedError(f"{name} ({type(module).__name__}) is not implemented: {why}")

    parameters = dict(module.named_parameters())
    if not module.has_gate:
        raise declined("its experts have no gate")
    if getattr(module, "_is_expert_parallel", False):
        raise declined("its experts are spread over several processes")
    if extra := [key for key in parameters if key not in _PARAMETERS]:
        raise declined(f"it has the parameter {extra[0]}")
    gate_up, down, gate_up_bias, down_bias = map(parameters.get, _PARAMETERS)
    if any(w is None or w.is_meta or w.dtype not in checks.FLOAT_DTYPES for w in (gate_up, down)):
        raise declined("its weights are quantized, or are not in memory")
    if module.is_transposed:
        gate_up, down = module.gate_up_proj.mT, module.down_proj.mT
    if not getattr(module, "is_concatenated", True):
        gate_up, gate_up_bias = _gate_first(gate_up), _gate_first(gate_up_bias)
    if (activation := _activation(module)) is None:
        raise declined("its activation is neither SiLU nor a clamped SwiGLU")
    arguments = {
        "gate_up": gate_up,
        "down": down,
        "gate_up_bias": gate_up_bias,
        "down_bias": down_bias,
        "activation": activation,
    }
    if not _agrees(module, arguments):
        raise declined("it does more than down(activation(gate, up))")
    return arguments


def _gate_first(interleaved: Any) -> Any:
    return (
        None if interleaved is None else torch.cat([interleaved[:, 0::2], interleaved[:, 1::2]], 1)
    )


def _activation(module: Any) -> ClampedSwiGLU | None:
    """Found by trying the module's own, on both sides of any limit that it could have."""
    sizes = torch.logspace(-2, 4.5, 40, device=module.down_proj.device)
    gate, up = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).split(1, dim=1)
    try:
        theirs = module._apply_gate(torch.cat([gate, up], dim=1))
    except RuntimeError:  # it needs the layer's own width, so it does not treat each pair alone
        return None
    matches = (f for f in _candidates(module) if torch.allclose(f(gate, up), theirs, 1e-4, 1e-5))
    return next(matches, None)


def _candidates(module: Any) -> Iterator[ClampedSwiGLU]:
    def settings(word: str) -> list[float]:
        numbers = (value for key, value in vars(module).items() if word in key)
        return [n for n in numbers if type(n) in (int, float) and 0 < n < math.inf]

    yield SILU
    for limit in (*settings("limit"), math.inf):
        for alpha in (1.0, *settings("alpha")):
            yield from (ClampedSwiGLU(limit, alpha, beta) for beta in (0.0, 1.0))


def _agrees(module: Any, arguments: dict[str, Any]) -> bool:
    """Whether transformers' own loop gives what our reference does, for two tokens."""
    down, rng = arguments["down"], torch.Generator().manual_seed(0)
    x = torch.randn(2, down.shape[1], generator=rng, device="cpu").to(down)
    ids = torch.tensor([[0], [len(down) - 1]], device=down.device)
    weights = x.new_tensor([[0.5], [0.75]])
    theirs = type(module).forward.__wrapped__(module, x, ids, weights).double()
    ours = reference_experts(x, ids, weights, **arguments).double()
    return bool((ours - theirs).norm() <= _PROBE_TOLERANCE * theirs.norm())
