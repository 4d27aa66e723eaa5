"""Runs the experts of a transformers model on our kernels."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import checks
from ..ops.layers.experts import Experts
from ..ops.layers.tracing import OPS, Traceable, custom_op, owner, traced
from ..reference.ops.activation import SILU, ClampedSwiGLU
from ..reference.ops.experts import experts as reference_experts
from ..registry import UnsupportedError
from .stamps import is_between_processes, stamp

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
        activations = [_checked_activation(name, module) for name, module in modules.items()]
        layers = [
            _Packed(name, module, activation=activation, quantization=quantization, backend=backend)
            for (name, module), activation in zip(modules.items(), activations, strict=True)
        ]
    for module, layer in zip(modules.values(), layers, strict=True):
        setattr(module, _ATTRIBUTE, layer)
    ExpertsInterface.register(_NAME, _forward)
    model.set_experts_implementation(_NAME)
    if any(module.config._experts_implementation != _NAME for module in modules.values()):
        raise UnsupportedError(f"{type(model).__name__} does not let its experts be swapped")
    return list(modules)


class _Packed(Traceable):
    """A packed copy of a module's weights, which is made again whenever they may have changed."""

    def __init__(self, name: str, module: nn.Module, **settings: Any) -> None:
        self._name, self._settings = name, settings
        # Not the module itself, which holds this: a cycle would delay freeing the model.
        self._parameters: dict[str, Any] = module._parameters
        self._layout = _layout(module)
        for parameter in module.parameters():
            if stamp(parameter) is None:  # such as one that maps the checkpoint
                with torch.inference_mode(parameter.is_inference()):
                    parameter.data = parameter.detach().clone()
        self._pack(self._stamps())

    def __call__(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if (stamps := self._stamps()) != self._packed_stamps:
            self._pack(stamps)
        return self.layer(hidden.to(self._dtype), ids, weights).to(hidden.dtype)

    def _stamps(self) -> list[object]:
        stamps = [stamp(p) for p in self._parameters.values() if p is not None]
        if None in stamps:
            raise ValueError(
                f"the weights of {self._name} are now shared with NumPy, a file or another "
                "process, whose writes would go unseen; call use_experts again"
            )
        return stamps

    def _pack(self, stamps: list[object]) -> None:
        # From copies, as a kernel asks for a pointer that can write, which changes the stamps.
        copies = {k: p.detach().clone() for k, p in self._parameters.items() if p is not None}
        weights = _weights(self._name, copies, *self._layout)
        self.layer, self._dtype = Experts(**weights, **self._settings), weights["down"].dtype
        self._packed_stamps = stamps


@custom_op(
    "model_experts(Tensor layer, Tensor hidden, Tensor topk_ids, Tensor topk_weights) -> Tensor",
    lambda layer, hidden, *_: hidden.new_empty(hidden.shape),
)
def _model_experts(layer: Tensor, *arguments: Tensor) -> object:
    return owner(layer)(*arguments)


def _forward(module: Any, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    packed: _Packed | None = getattr(module, _ATTRIBUTE, None)
    if packed is None:
        raise ValueError("these experts are new; call use_experts again")
    out: Tensor
    if torch.compiler.is_compiling():
        out = OPS.model_experts(packed._handle, *traced(hidden, ids, weights))
    else:
        out = packed(hidden, ids, weights)
    if torch.is_grad_enabled():
        out = _NoGradient.apply(out, hidden, module.down_proj)  # type: ignore[no-untyped-call]
    return out


class _NoGradient(torch.autograd.Function):
    """Without it, a backward pass would leave the experts out in silence."""

    @staticmethod
    def forward(context: Any, out: Tensor, *sources: Tensor) -> Tensor:
        context.sources = [(source.shape, source.dtype) for source in sources]
        return out.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        # As ops, so that compiling the backward pass does not raise, and running it does.
        hidden, down = (OPS.no_gradient(gradient, *like) for like in context.sources)
        return None, hidden, down


@custom_op(
    "no_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor",
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)
def _no_gradient(*_: object) -> None:
    raise UnsupportedError("verikern's experts have no gradient; they are for inference")


def _checked_activation(name: str, module: Any) -> ClampedSwiGLU:
    """The activation with which an `Experts` computes what `module` does."""
    name = f"{name} ({type(module).__name__})"
    if not module.has_gate:
        raise _declined(name, "its experts have no gate")
    if getattr(module, "_is_expert_parallel", False):
        raise _declined(name, "its experts are spread over several processes")
    if any(map(is_between_processes, module.parameters())):
        raise _declined(name, "other processes can write to its weights; use a copy.deepcopy")
    weights = _weights(name, dict(module.named_parameters()), *_layout(module))
    if (activation := _activation(module)) is None:
        raise _declined(name, "its activation is neither SiLU nor a clamped SwiGLU")
    if not _agrees(module, weights | {"activation": activation}):
        raise _declined(name, "it does more than down(activation(gate, up))")
    return activation


def _declined(name: str, why: str) -> UnsupportedError:
    return UnsupportedError(f"{name} is not implemented: {why}")


def _layout(module: Any) -> tuple[bool, bool]:
    """Whether its matrices are transposed, and whether gate and up are interleaved."""
    return module.is_transposed, not getattr(module, "is_concatenated", True)


def _weights(
    name: str, parameters: dict[str, Any], transposed: bool, interleaved: bool
) -> dict[str, Any]:
    """A module's parameters as the arguments of an `Experts`."""
    if extra := [key for key in parameters if key not in _PARAMETERS]:
        raise _declined(name, f"it has the parameter {extra[0]}")
    gate_up, down, gate_up_bias, down_bias = map(parameters.get, _PARAMETERS)
    if any(w is None or w.is_meta or w.dtype not in checks.FLOAT_DTYPES for w in (gate_up, down)):
        raise _declined(name, "its weights are quantized, or are not in memory")
    if transposed:
        gate_up, down = parameters["gate_up_proj"].mT, parameters["down_proj"].mT
    if interleaved:
        gate_up, gate_up_bias = _gate_first(gate_up), _gate_first(gate_up_bias)
    return {"gate_up": gate_up, "down": down, "gate_up_bias": gate_up_bias, "down_bias": down_bias}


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
    apart: dict[str, Any] = arguments | {"gate_up": arguments["gate_up"].chunk(2, 1)}
    ours = reference_experts(x, ids, weights, **apart).double()
    return bool((ours - theirs).norm() <= _PROBE_TOLERANCE * theirs.norm())
