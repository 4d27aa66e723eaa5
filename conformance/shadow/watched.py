"""Stand-ins for a model's kernels. Each passes a call on as it is, and has it checked."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.catalog import CPU
from ...ops.interfaces import Bound
from ...reference.formats.weight_formats import Weight, empty_weight
from ...reference.ops.sample import Logprob, SampleOutput
from ...reference.sampling.sample_row import SampleRow
from ...registry import Kernel
from ..records.sample import SampleCase, tabulate
from ..records.shared.saved_rows import rows_as_bytes
from ..records.shared.values import parts_of
from . import calls
from .monitor import Shadow
from .report import Site


def watch(kernel: Kernel, spec: Any, role: str, shadow: Shadow) -> "Watched":
    """Makes the kernel for `spec`. `role` is what the model calls it."""
    return _CLASSES.get(kernel.op, Watched)(kernel, spec, role, shadow)


class Watched:
    def __init__(self, kernel: Kernel, spec: Any, role: str, shadow: Shadow) -> None:
        self.spec = spec
        #: None outside the layers.
        self.layer: int | None = None
        self._kernel, self._role, self._shadow = kernel, role, shadow
        self._inner = kernel.factory(spec, CPU)

    def bind(self, *args: Any, **kwargs: Any) -> Bound:
        bound = self._inner.bind(*args, **kwargs)
        return partial(self._run, bound, partial(self._describe, *args, **kwargs))

    def _describe(self, *args: Any, **kwargs: Any) -> calls.Call:
        return calls.WEIGHTLESS[self.spec.op](self.spec, *args, **kwargs)

    def _run(self, bound: Bound, describe: Callable[[], calls.Call], role: str = "") -> None:
        if self._shadow.started:
            site = Site(self.layer, self._kernel.op, role or self._role, self._kernel.name)
            self._shadow.check(site, bound, describe)
        else:
            bound()


class _Quantize(Watched):
    """Runs while the model loads. The first weight of each shape is checked."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._shapes: set[torch.Size] = set()

    def bind(self, weight: Tensor, codes: Tensor, scales: Tensor) -> Bound:
        bound: Bound = self._inner.bind(weight, codes, scales)
        if weight.shape in self._shapes:
            return bound
        self._shapes.add(weight.shape)
        site = Site(None, self._kernel.op, self._role, self._kernel.name)
        return partial(
            self._shadow.check, site, bound, partial(self._describe, weight, codes, scales)
        )


class _Linear(Watched):
    """Keeps the weights as they came, so that a fault in packing them shows too."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        spec = self.spec
        shape = spec.out_features, spec.in_features
        self._weight = empty_weight(spec.weights, spec.dtype, shape, CPU)
        bias = torch.zeros(spec.out_features, dtype=torch.float32)
        self._loaded = parts_of("weight", self._weight) | {"bias": bias}

    def load(self, weight: Weight, first: int = 0) -> None:
        self._weight[first : first + len(weight)] = weight
        self._inner.load(weight, first)

    def load_bias(self, bias: Tensor) -> None:
        self._loaded["bias"].copy_(bias)
        self._inner.load_bias(bias)

    def rows(self, ids: Tensor) -> Tensor:
        out = torch.empty(len(ids), self.spec.in_features, dtype=torch.float32, device=CPU)
        describe = partial(calls.lookup, self.spec, self._loaded, ids, out)
        self._run(lambda: out.copy_(self._inner.rows(ids)), describe, "embedding")
        return out

    def _describe(self, *args: Any, **kwargs: Any) -> calls.Call:
        return calls.linear(self.spec, self._loaded, *args, **kwargs)


class _Experts(Watched):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        spec = self.spec
        e, h, i = spec.experts, spec.hidden, spec.intermediate
        self._loaded = {
            "gate_up_bias": torch.zeros(e, 2 * i, dtype=torch.float32),
            "down_bias": torch.zeros(e, h, dtype=torch.float32),
        }
        self._weights = {}
        for part, shape in {"gate": (e, i, h), "up": (e, i, h), "down": (e, h, i)}.items():
            self._weights[part] = empty_weight(spec.weights, spec.dtype, shape, CPU)
            self._loaded |= parts_of(part, self._weights[part])

    def load(self, expert: int, part: str, weight: Weight) -> None:
        self._weights[part][expert] = weight
        self._inner.load(expert, part, weight)

    def load_bias(self, gate_up: Tensor | None, down: Tensor | None) -> None:
        for name, bias in (("gate_up_bias", gate_up), ("down_bias", down)):
            if bias is not None:
                self._loaded[name].copy_(bias)
        self._inner.load_bias(gate_up, down)

    def _describe(self, *args: Any, **kwargs: Any) -> calls.Call:
        return calls.experts(self.spec, self._loaded, *args, **kwargs)


class _Sampler(Watched):
    def sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> SampleOutput:
        results: list[SampleOutput] = []

        def describe() -> calls.Call:
            case = self._case(logits, [row.params.logprobs or 0 for row in rows], given=False)
            numbers, requests = torch.arange(len(rows)), rows_as_bytes(rows)
            return calls.Call(
                case,
                lambda: {"logits": logits},
                lambda: _table(results[0].token_ids.tolist(), results[0].logprobs, case.top),
                {"numbers": numbers, "requests": requests},
            )

        self._run(lambda: results.append(self._inner.sample(logits, rows)), describe)
        return results[0]

    def logprobs(self, logits: Tensor, tokens: Sequence[int], top: int) -> list[dict[int, Logprob]]:
        reports: list[dict[int, Logprob]] = []

        def describe() -> calls.Call:
            case = self._case(logits, [top], given=True)
            return calls.Call(
                case,
                lambda: {"logits": logits},
                lambda: _table(tokens, reports, case.top),
                {"numbers": torch.tensor(tokens)},
            )

        self._run(lambda: reports.extend(self._inner.logprobs(logits, tokens, top)), describe)
        return reports

    def _case(self, logits: Tensor, tops: list[int], given: bool) -> SampleCase:
        rows, vocab_size = logits.shape
        top = vocab_size if -1 in tops else min(max(tops), vocab_size)
        return SampleCase(logits.dtype, rows, vocab_size, top=top, given=given)


def _table(*args: Any) -> dict[str, Tensor]:
    return dict(zip(("choices", "logprobs"), tabulate(*args), strict=True))


_CLASSES = {"quantize": _Quantize, "linear": _Linear, "experts": _Experts, "sample": _Sampler}
