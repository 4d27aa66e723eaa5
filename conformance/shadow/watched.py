"""Stand-ins for a model's kernels. Each passes a call on as it is, and has it checked."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.catalog import CPU
from ...ops.op import Bound
from ...reference.ops.sample import Logprob, SampleOutput
from ...reference.sampling.sample_row import SampleRow
from ...registry import Kernel
from ..harness.record import Tensors
from ..records import RECORDS
from ..records.linear import LinearCase
from ..records.sample import tabulate
from ..records.shared.saved_rows import rows_as_bytes
from ..records.shared.values import mask_of, parts_of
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
        self._record = RECORDS[kernel.op]
        self._inner = kernel.factory(spec, CPU)
        # It keeps the weights as they came, so that a fault in packing them shows too.
        self._twin = self._record.definition.reference(spec, CPU)

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Each of the op's `load` methods."""
        if not name.startswith("load"):
            raise AttributeError(name)
        methods = getattr(self._twin, name), getattr(self._inner, name)

        def load(*args: Any, **kwargs: Any) -> None:
            for method in methods:
                method(*args, **kwargs)

        return load

    def bind(self, *args: Any, **kwargs: Any) -> Bound:
        bound = self._inner.bind(*args, **kwargs)
        return partial(self._run, bound, partial(self._describe, *args, **kwargs))

    def _describe(self, *args: Any, **kwargs: Any) -> calls.Call:
        given = self._record.definition.signature.bind(*args, **kwargs)
        given.apply_defaults()
        return calls.capture(self._record, self.spec, given.arguments, self._weights())

    def _weights(self) -> Tensors:
        each = (parts_of(name, weight) for name, weight in self._twin._loaded().items())
        return {name: part for parts in each for name, part in parts.items()}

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
        self._shapes: set[tuple[torch.Size, torch.dtype]] = set()

    def bind(self, weight: Tensor, codes: Tensor, scales: Tensor) -> Bound:
        bound: Bound = self._inner.bind(weight, codes, scales)
        if (weight.shape, weight.dtype) in self._shapes:
            return bound
        self._shapes.add((weight.shape, weight.dtype))
        site = Site(None, self._kernel.op, self._role, self._kernel.name)
        return partial(
            self._shadow.check, site, bound, partial(self._describe, weight, codes, scales)
        )


class _Linear(Watched):
    def rows(self, ids: Tensor) -> Tensor:
        n, k = self.spec.out_features, self.spec.in_features
        out = torch.empty(len(ids), k, dtype=torch.float32, device=CPU)

        def describe() -> calls.Call:
            case = LinearCase(
                self.spec.dtype, len(ids), n, k, weights=self.spec.weights, lookup=True
            )
            loaded = self._weights()
            touched = dict.fromkeys(loaded.keys() - {"weight_order"}, mask_of(n, ids))
            return calls.Call(case, lambda: {"x": ids}, lambda: {"out": out}, loaded, touched)

        self._run(lambda: out.copy_(self._inner.rows(ids)), describe, "embedding")
        return out


class _Sampler(Watched):
    def sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> SampleOutput:
        results: list[SampleOutput] = []

        def describe() -> calls.Call:
            case = self._record.case_of(self.spec, {"logits": logits, "rows": rows})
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
            case = self._record.case_of(self.spec, {"logits": logits, "top": top})
            return calls.Call(
                case,
                lambda: {"logits": logits},
                lambda: _table(tokens, reports, case.top),
                {"numbers": torch.tensor(tokens)},
            )

        self._run(lambda: reports.extend(self._inner.logprobs(logits, tokens, top)), describe)
        return reports


def _table(*args: Any) -> dict[str, Tensor]:
    return dict(zip(("choices", "logprobs"), tabulate(*args), strict=True))


#: The ops that run while loading, or that have calls which are not bound.
_CLASSES: dict[str, type[Watched]] = {"quantize": _Quantize, "linear": _Linear, "sample": _Sampler}
