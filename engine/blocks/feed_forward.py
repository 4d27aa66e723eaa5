"""An MLP, or a mixture of them. A dense one runs as a mixture of one expert."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from ...ops.op import Bound
from ...reference.ops.activation import SILU, Activation
from ...reference.ops.reweight import ReweightSpec
from ...reference.ops.route import Grouping, RouteSpec
from .block import Block, Own, Scratch, Step, bind_stream_norm
from .param import COLUMNS, ROWS, Cut, Origin, Param, Precision, matrix, vector
from .parts import Bank, Norm, Part, Projection, Values, Weightless
from .split import Split

T = TypeVar("T")


class Separate(NamedTuple):
    """A module for each matrix. In a mixture, "{}" stands for the expert's number.

    The gate's is not used if the activation has none.
    """

    gate: str
    up: str
    down: str


class Fused(NamedTuple):
    """A tensor for any gate above the up, and one for the down. A mixture's stack its experts."""

    gate_up: str
    down: str
    #: Whether gate and up rows alternate, and unquantized matrices are stored transposed.
    interleaved: bool = False


class Router(NamedTuple):
    #: Each name that checkpoints give its module.
    names: Sequence[str]
    experts: int
    top_k: int
    renormalize: bool = True
    #: With none, the weights are a softmax.
    grouping: Grouping | None = None
    bias: bool = False
    #: The name of a tensor that is added to the scores only to choose among them.
    choice_bias: str | None = None
    #: The name of a tensor with a factor for each expert's weight.
    gains: str | None = None
    #: Its own norm of the stream, if it does not take the block's input.
    norm: Norm | None = None
    #: Multiplies its logits.
    scale: float = 1


@dataclass(frozen=True, kw_only=True)
class FeedForward(Block):
    #: Each way in which checkpoints name its weights. The first is the family's original one.
    spellings: Sequence[Separate | Fused]
    width: int
    router: Router | None = None
    activation: Activation = SILU
    bias: bool = False
    #: This rank's features of every expert, if not all.
    share: range | None = None

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        experts = [self._weights(expert) for expert in range(self._experts)]
        top_k = self.router.top_k if self.router else 1
        bank = Bank(experts, self._biases() if self.bias else (), top_k, self.activation)
        return self._router_parts() | {"experts": bank}

    def scratch(self, dtype: torch.dtype) -> dict[str, Scratch]:
        if not (router := self.router):
            return {
                "ids": Scratch((1,), torch.int32, 0),
                "weights": Scratch((1,), torch.float32, 1),
            }
        normed = {"router_input": Scratch((self.hidden,), dtype)} if router.norm else {}
        return normed | {
            "logits": Scratch((router.experts,), torch.float32),
            "ids": Scratch((router.top_k,), torch.int32),
            "weights": Scratch((router.top_k,), torch.float32),
        }

    def shard(self, split: Split) -> Self:
        """By width. Every rank runs the router for itself."""
        *_, down = self._weights(0)
        share = split.columns(f"intermediate features of layer {self.layer}", down)
        return replace(self, rank=split.rank, share=share)

    def bind(self, own: Own, s: Step) -> Iterator[Bound]:
        if router := self.router:
            x, bias = s.normed, [own.choice_bias] if router.choice_bias else []
            if router.norm:
                yield bind_stream_norm(own.router_norm, s, x := own.router_input)
            yield from own.router.bind(x, own.logits, router.scale)
            yield own.route.bind(own.logits, own.ids, own.weights, *bias)
            if router.gains:
                yield own.reweight.bind(own.ids, own.weights, own.gains)
        yield from self._bind_experts(own, s.normed, s.output)

    def _bind_experts(self, own: Own, x: Tensor, out: Tensor) -> Iterator[Bound]:
        yield own.experts.bind(x, own.ids, own.weights, out)

    @property
    def _features(self) -> int:
        """Of an expert's input and output."""
        return self.hidden

    @property
    def _experts(self) -> int:
        return self.router.experts if self.router else 1

    def _router_parts(self) -> dict[str, Part]:
        if not (router := self.router):
            return {}
        shape = router.experts, self.hidden
        weight = Param(shape, tuple(Origin(f"{n}.weight", shape, "Linear") for n in router.names))
        bias = Param(shape[:1], tuple(Origin(f"{n}.bias", shape[:1]) for n in router.names))
        spec = RouteSpec(router.experts, router.top_k, router.renormalize, router.grouping)
        parts = {"router": Projection([weight], [bias] * router.bias), "route": Weightless(spec)}
        if router.choice_bias:
            parts["choice_bias"] = Values(vector(router.choice_bias, router.experts))
        if router.gains:
            parts["gains"] = Values(vector(router.gains, router.experts))
            parts["reweight"] = Weightless(ReweightSpec(router.experts))
        return parts | ({"router_norm": router.norm} if router.norm else {})

    def _weights(self, expert: int) -> list[Param]:
        wide, narrow = (self.width, self._features), (self._features, self.width)
        gate, up, down = zip(*(self._origins(one, expert) for one in self.spellings), strict=True)
        kind: Precision = "routed" if self._experts > 1 else "usual"
        return [
            *(Param(wide, one, kind).keeping(ROWS, self.share) for one in self._inputs(gate, up)),
            Param(narrow, down, kind).keeping(COLUMNS, self.share),
        ]

    def _origins(self, spelling: Separate | Fused, expert: int) -> list[Origin]:
        width, hidden = self.width, self._features
        if isinstance(spelling, Separate):
            shapes = (width, hidden), (width, hidden), (hidden, width)
            names = (f"{module.format(expert)}.weight" for module in spelling)
            return [Origin(*pair, "Linear") for pair in zip(names, shapes, strict=True)]

        def whole(name: str, *shape: int) -> Origin:
            if not self.router:
                return Origin(name, shape, "Linear")
            stacked = self._experts, *shape
            return Origin(name, stacked, "Experts", expert, transposed=spelling.interleaved)

        if "gate" not in self.activation.inputs:
            return [whole(spelling.gate_up, width, hidden)] * 2 + [
                whole(spelling.down, hidden, width)
            ]
        both = whole(spelling.gate_up, 2 * width, hidden)
        halves = (both._replace(cut=Cut(ROWS, half)) for half in self._halves(spelling))
        return [*halves, whole(spelling.down, hidden, width)]

    def _biases(self) -> list[Param]:
        """A dense MLP's are beside its weights. A mixture's are stacked, as gpt-oss has them."""
        if isinstance(spelling := self.spellings[0], Separate):
            sizes = self.width, self.width, self.hidden
            gate, up, down = (vector(f"{m}.bias", n) for m, n in zip(spelling, sizes, strict=True))
        else:
            both = Origin(f"{spelling.gate_up}_bias", (self._experts, 2 * self.width))
            halves = (both._replace(cut=Cut(COLUMNS, half)) for half in self._halves(spelling))
            gate, up = (Param((self._experts, self.width), (half,)) for half in halves)
            down = vector(f"{spelling.down}_bias", self._experts, self.hidden)
        own = (bias.keeping(len(bias.shape) - 1, self.share) for bias in self._inputs(gate, up))
        return [*own, replace(down, zeroed=bool(self.rank))]

    def _inputs(self, gate: T, up: T) -> list[T]:
        return [{"gate": gate, "up": up}[name] for name in self.activation.inputs]

    def _halves(self, spelling: Fused) -> tuple[range, range]:
        rows = range(2 * self.width)
        if spelling.interleaved:
            return rows[0::2], rows[1::2]
        return rows[: self.width], rows[self.width :]


@dataclass(frozen=True, kw_only=True)
class LatentExperts(FeedForward):
    """Experts that work in fewer features than the stream has, between two projections."""

    latent: int
    #: The modules that lead into those features, and out of them.
    ends: tuple[str, str]
    ends_bias: bool = False

    def parts(self, dtype: torch.dtype) -> dict[str, Part]:
        (into, back), sizes = self.ends, (self.latent, self.hidden)
        biases = [vector(f"{name}.bias", n) for name, n in zip(self.ends, sizes, strict=True)]
        last_bias = replace(biases[1], zeroed=bool(self.rank))
        return super().parts(dtype) | {
            "narrow": Projection([matrix(f"{into}.weight", *sizes)], biases[: self.ends_bias]),
            "widen": Projection(
                [matrix(f"{back}.weight", *sizes[::-1])], [last_bias] * self.ends_bias
            ),
        }

    def scratch(self, dtype: torch.dtype) -> dict[str, Scratch]:
        return super().scratch(dtype) | {"latents": Scratch((2, self.latent), dtype)}

    def _bind_experts(self, own: Own, x: Tensor, out: Tensor) -> Iterator[Bound]:
        before, after = own.latents.unbind(1)
        yield from own.narrow.bind(x, before)
        yield from super()._bind_experts(own, before, after)
        yield from own.widen.bind(after, out)

    @property
    def _features(self) -> int:
        return self.latent
