"""The public ops as `torch.ops.verikern.*`, which they call while `torch.compile` traces them.

A graph holds tensors, not Python objects, so an op is given its layer's handle and looks the layer
up when it runs. It then makes the ordinary eager call, with the same checks and the same bits.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

OPS: Any = torch.ops.verikern
_LIBRARY = torch.library.Library("verikern", "FRAGMENT")
_OWNERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_numbers = itertools.count()

F = TypeVar("F", bound=Callable[..., object])


class Traceable:
    """Its handle is a tensor, so that layers of one shape share a compiled graph."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self, number = super().__new__(cls), next(_numbers)
        _OWNERS[number], self._handle = self, torch.tensor(number, device="cpu")
        return self

    _handle: Tensor

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps the handle that `__new__` gave it."""
        return {name: value for name, value in vars(self).items() if name != "_handle"}


def owner(handle: Tensor) -> Any:
    return _OWNERS[int(handle)]


def custom_op(schema: str, result: Callable[..., object], *tags: torch.Tag) -> Callable[[F], F]:
    """Defines an op. `result` takes its arguments, and gives empty tensors like its outputs."""

    def define(run: F) -> F:
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"verikern::{name}", result, lib=_LIBRARY)
        return run

    return define


def traced(*values: Any) -> list[Tensor | None]:
    """Arguments for an op, from tensors or lists. As in an eager call, no gradient flows."""
    return [None if value is None else torch.as_tensor(value).detach() for value in values]
