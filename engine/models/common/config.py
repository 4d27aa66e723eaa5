"""config.json with transformers' defaults. It checks each value, and remembers which were read."""

import functools
import math
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import torch

from ....ops.checks import positive_int
from ....registry import UnsupportedError
from ...blocks.rotary import Rotary
from .rope import read_rotary


class Config:
    """`root` and `head` are the modules that the tensors' names start with.

    One that is `complete` has every key that its family reads, and so needs no transformers.
    """

    def __init__(self, raw: dict[str, Any], root: str, head: str, complete: bool = False) -> None:
        self._parsed = _as_it_is(raw) if complete else _with_defaults(raw)
        self.raw, self.root, self.head = raw, root, head
        #: Added to each norm's weights. A family that stores them less one sets it first.
        self.norm_offset = 0
        self.read: set[str] = set()
        #: Each RoPE that the family asked for, by the type of layer.
        self.ropes: dict[str | None, Rotary] = {}

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return getattr(self._parsed, key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return getattr(self._parsed, key, default)

    def flag(self, key: str) -> bool:
        return bool(self[key])

    def size(self, key: str) -> int:
        return positive_int(key, self[key])

    def positive(self, key: str) -> float:
        if not isinstance(value := self[key], int | float) or not 0 < value < math.inf:
            raise ValueError(f"{key} must be a positive number, not {value!r}")
        return value

    def one_of(self, key: str, *known: object) -> Any:
        """The first is the default, for a key that the family's class does not have."""
        if (value := self.get(key, known[0])) not in known:
            raise UnsupportedError(f"{key} {value!r} is not implemented")
        return value

    def layer(self, index: int) -> str:
        """The module that holds it."""
        return f"{self.root}.layers.{index}"

    @functools.cached_property
    def hidden(self) -> int:
        return self.size("hidden_size")

    @functools.cached_property
    def eps(self) -> float:
        """Of the norms."""
        key = "norm_eps" if self.get("rms_norm_eps") is None else "rms_norm_eps"
        if not 0 <= (eps := self[key]) < math.inf:
            raise ValueError(f"{key} must not be {eps}")
        return float(eps)

    @functools.cached_property
    def head_dim(self) -> int:
        usual = self.hidden // self.size("num_attention_heads")
        return positive_int("head_dim", self.get("head_dim") or usual)

    def rotary(
        self,
        layer_type: str | None = None,
        *,
        head_dim: int | None = None,
        partial: bool = False,
        heeded: Collection[str] = (),
    ) -> Rotary:
        """`partial` is whether the family heeds partial_rotary_factor, as it does those keys."""
        if layer_type not in self.ropes:
            positions, given = self.size("max_position_embeddings"), self["rope_parameters"]
            given = given[layer_type] if layer_type else given
            rest = {key: value for key, value in given.items() if key not in heeded}
            self.ropes[layer_type] = read_rotary(
                rest, head_dim or self.head_dim, positions, partial
            )
        return self.ropes[layer_type]

    def layer_type(self, layer: int, *known: str) -> str:
        """The first of `known` is the default."""
        types = self.get("layer_types")
        if (own := types[layer] if types else known[0]) not in known:
            raise UnsupportedError(
                f"layer type {own!r} is not implemented for {self['model_type']}"
            )
        return str(own)

    def window(self, layer: int) -> int | None:
        """sliding_window applies to the layers that layer_types marks, or else to all."""
        usual = "full_attention" if self["sliding_window"] is None else "sliding_attention"
        kind = self.layer_type(layer, usual, "full_attention", "sliding_attention")
        return self.size("sliding_window") if kind == "sliding_attention" else None


def _as_it_is(raw: dict[str, Any]) -> Any:
    dtype = raw["dtype"] and getattr(torch, raw["dtype"])
    layers = [SimpleNamespace(**own) for own in raw.get("per_layer_config", {}).values()]
    return SimpleNamespace(**raw | {"dtype": dtype, "per_layer_config": layers})


def _with_defaults(raw: dict[str, Any]) -> Any:
    from transformers import AutoConfig  # slow, so after the checks that do not need it

    try:
        return AutoConfig.for_model(**_with_floats(raw))
    except Exception as error:  # transformers reports bad fields with many types
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ValueError(" ".join(cause.split())) from None


def _with_floats(value: Any) -> Any:
    """JSON has no infinity, so transformers saves one as {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return [_with_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {key: _with_floats(item) for key, item in value.items()}
