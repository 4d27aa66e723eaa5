"""A gated MLP, or a mixture of them. A dense one runs as a mixture of one expert."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from ...ops.op import Bound
from ...reference.ops.activation import SILU, ClampedSwiGLU
from ...reference.ops.route import Grouping, RouteSpec
from .block import Block, Own, Scratch, Step
from .param import COLUMNS, ROWS, Cut, Origin, Param, vector
from .parts import Bank, Part, Projection, Values, Weightless
from .split import Split


class Separate(NamedTuple):
    """A module for each matrix. In a mixture, "{}" stands for the expert's number."""

    gate: str
    up: str
    down: str


class Fused(NamedTuple):
    """A tensor for the gate above the up, and one for the down. A mixture's stack its experts."""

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


@dataclass(frozen=True, kw_only=True)
class FeedForward(Block):
    #: Each way in which checkpoints name its weights. The first is the family's original one.
    spellings: Sequence[Separate | Fused]
    width: int
    router: Router | None = None
    activation: ClampedSwiGLU = SILU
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
        return {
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
        if self.router:
            bias = [own.choice_bias] if self.router.choice_bias else []
            yield from own.router.bind(s.normed, own.logits)
            yield own.route.bind(own.logits, own.ids, own.weights, *bias)
        yield own.experts.bind(s.normed, own.ids, own.weights, s.output)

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
        return parts

    def _weights(self, expert: int) -> list[Param]:
        wide, narrow = (self.width, self.hidden), (self.hidden, self.width)
        gate, up, down = zip(*(self._origins(one, expert) for one in self.spellings), strict=True)
        return [
            Param(wide, gate, "asked").keeping(ROWS, self.share),
            Param(wide, up, "asked").keeping(ROWS, self.share),
            Param(narrow, down, "asked").keeping(COLUMNS, self.share),
        ]

    def _origins(self, spelling: Separate | Fused, expert: int) -> list[Origin]:
        width, hidden = self.width, self.hidden
        if isinstance(spelling, Separate):
            shapes = (width, hidden), (width, hidden), (hidden, width)
            names = (f"{module.format(expert)}.weight" for module in spelling)
            return [Origin(*pair, "Linear") for pair in zip(names, shapes, strict=True)]

        def whole(name: str, *shape: int) -> Origin:
            if not self.router:
                return Origin(name, shape, "Linear")
            stacked = self._experts, *shape
            return Origin(name, stacked, "Experts", expert, transposed=spelling.interleaved)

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
        own = (bias.keeping(len(bias.shape) - 1, self.share) for bias in (gate, up))
        return [*own, replace(down, zeroed=bool(self.rank))]

    def _halves(self, spelling: Fused) -> tuple[range, range]:
        rows = range(2 * self.width)
        if spelling.interleaved:
            return rows[0::2], rows[1::2]
        return rows[: self.width], rows[self.width :]
