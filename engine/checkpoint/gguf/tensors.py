"""A GGUF file's tensors under transformers' names, with the converter's changes undone."""

import functools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ....reference.formats.weight_formats import (
    QuantizedWeight,
    Weight,
    WeightFormat,
    row_bytes,
    values_of,
)
from ....registry import UnsupportedError, warn_once
from ..checkpoint import Tensors
from ..files import slices
from ..inventory import listed
from ..quantization import GGUF, Quantization
from .architectures import Translation
from .blocks import format_of, is_native
from .header import Entry, Header
from .names import gguf_names
from .rows import Rows, read_rows_of
from .transforms import FUSED, JOINED, Join, Pick, Undo

_DTYPES = {Type.F32: torch.float32, Type.F16: torch.float16}
#: The fewest columns that can move with their scales.
_RUN = 32


@dataclass(frozen=True, eq=False)
class View:
    """Some rows of one of the file's tensors."""

    name: str
    shape: tuple[int, ...]
    format: WeightFormat | None
    entry: Entry
    #: A vector's rows are its numbers, so they are picked after it is read.
    rows: Rows
    #: Where the file has each of some equal runs of columns.
    columns: Tensor | None = None
    undo: Undo = Undo()  # noqa: RUF009  It is immutable.

    @property
    def taken(self) -> list[tuple[Entry, int]]:
        return [(self.entry, math.prod(self.shape))]


@dataclass(frozen=True)
class Joined:
    name: str
    shape: tuple[int, ...]
    entries: tuple[Entry, ...]
    join: Join
    format: None = None

    @property
    def taken(self) -> list[tuple[Entry, int]]:
        return [(entry, entry.size) for entry in self.entries]


class GgufTensors(Tensors[View | Joined]):
    """A tensor that is missing, or has the wrong shape, is refused as soon as it is looked for."""

    file_format = GGUF

    def __init__(self, name: str, header: Header, translation: Translation) -> None:
        self.name, self._entries = name, header.entries
        self._config, self._undos, self._spare = translation
        weights: Counter[Type] = Counter()
        for entry in self._entries.values():
            weights[entry.type] += entry.size
        self.quantization = Quantization(GGUF) if any(map(format_of, weights)) else None
        most = Type.BF16 if self.quantization else max(weights, key=weights.__getitem__)
        usual = _DTYPES.get(most, torch.bfloat16)
        self.dtype = torch.bfloat16 if self._config["dtype"] and usual == torch.float16 else usual
        self._undo = functools.cache(self._undo_for)
        self._last: tuple[str, Weight] | None = None

    def has(self, name: str) -> bool:
        layer, names, _ = gguf_names(name)
        return any(self._holder(layer, own) for own in names)

    def find(
        self, name: str, shape: tuple[int, ...], kind: str | None, transposed: bool
    ) -> View | Joined:
        layer, names, expert = gguf_names(name)
        for own in names:
            if holder := self._holder(layer, own):
                return self._view(name, shape, *holder, expert, self._undo(own))
            if join := JOINED.get(own):
                parts = join.parts(self._config, shape).items()
                entries = (self._shaped(layer + part, its) for part, its in parts)
                return Joined(name, shape, tuple(entries), join)
        wanted = " or ".join(layer + own for own in names) or name
        raise ValueError(f"{self.name} lacks the tensor {wanted}")

    def check(
        self,
        needed: Collection[View | Joined],
        spare: Collection[str],
        harmless: str,
        model_type: str,
    ) -> None:
        taken: Counter[str] = Counter()
        for tensor in needed:
            for entry, count in tensor.taken:
                taken[entry.name] += count
        is_spare = re.compile(self._spare).fullmatch
        entries = [entry for entry in self._entries.values() if not is_spare(entry.name)]
        if unused := [entry.name for entry in entries if entry.name not in taken]:
            raise UnsupportedError(
                f"{self.name} has {listed(unused)}, which {model_type} does not use, so it is "
                "some other model"
            )
        if odd := next((entry for entry in entries if taken[entry.name] != entry.size), None):
            raise ValueError(
                f"{self.name}: tensor {odd.name} has shape {list(odd.shape)}, but its metadata "
                f"calls for {taken[odd.name]:,} weights"
            )
        self._tell_of_widening([tensor for tensor in needed if isinstance(tensor, View)])

    def slabs(self, tensor: View | Joined) -> Iterator[tuple[int, Weight]]:
        if isinstance(tensor, Joined):
            yield 0, self.read(tensor)
            return
        for rows in slices(*tensor.shape):
            yield rows.start, self._rows(tensor, tensor.rows[rows])

    def read(self, tensor: View | Joined, expert: int | None = None) -> Weight:
        """The last is kept, as it may hold several parameters."""
        if not self._last or self._last[0] != tensor.name:
            self._last = None
            self._last = tensor.name, self._whole(tensor)
        return self._last[1]

    def close(self) -> None:
        self._last = None

    def _whole(self, tensor: View | Joined) -> Weight:
        if isinstance(tensor, Joined):
            return tensor.join.joined(*map(_decoded, tensor.entries)).reshape(tensor.shape)
        if len(tensor.shape) == 2:
            return self._rows(tensor, tensor.rows)
        rows = tensor.rows if isinstance(tensor.rows, Tensor) else list(tensor.rows)
        values = _decoded(tensor.entry).view(-1, *tensor.shape[1:])[rows]
        try:
            return tensor.undo.values(values) if tensor.undo.values else values
        except ValueError as error:
            raise ValueError(f"{self.name}: tensor {tensor.entry.name}: {error}") from None

    def _holder(self, layer: str, name: str) -> tuple[Entry, Pick | None] | None:
        if entry := self._entries.get(layer + name):
            return entry, None
        module, _, ending = name.rpartition(".")
        for fused, pick in FUSED.get(module, {}).items():
            if entry := self._entries.get(f"{layer}{fused}.{ending}"):
                return entry, pick
        return None

    def _undo_for(self, name: str) -> Undo:
        return next((one for to, one in self._undos.items() if re.fullmatch(to, name)), Undo())

    def _view(
        self,
        name: str,
        shape: tuple[int, ...],
        entry: Entry,
        pick: Pick | None,
        expert: int | None,
        undo: Undo,
    ) -> View:
        config, count, width = self._config, shape[0], math.prod(shape[1:])
        experts = 1 if expert is None else entry.shape[0]
        total = entry.size // (experts * width)
        rows = pick(config, total, count) if pick else range(count)
        least, most = (rows[0], rows[-1]) if isinstance(rows, range) else (0, int(rows.max()))
        # The converter drops and adds dimensions of 1, and gives Mamba's norm a row for each group.
        fits = len(shape) == 1 or entry.shape[-1] == shape[-1]
        fits &= 0 <= least <= most < total and (expert or 0) < experts
        if not fits or (not pick and entry.size != experts * count * width):
            what = "its" if expert is None else f"expert {expert}'s"
            raise ValueError(
                f"{self.name}: tensor {entry.name} has shape {list(entry.shape)}, but {what} "
                f"metadata calls for {list(shape)}{' among its rows' * bool(pick)}"
            )
        first = (expert or 0) * total
        if isinstance(rows, range) and not undo.rows:
            rows = range(first + rows.start, first + rows.stop)
        else:
            picked = (
                rows if isinstance(rows, Tensor) else torch.arange(least, most + 1, device="cpu")
            )
            rows = first + (picked[undo.rows(config, count)] if undo.rows else picked)
        format = format_of(entry.type) if len(shape) == 2 else None
        columns = undo.columns(config) if undo.columns else None
        if columns is not None and columns.tolist() == list(range(len(columns))):
            columns = None
        if format and columns is not None:
            group = math.gcd(format.group, width // len(columns))
            format = None if group % _RUN else replace(format, group=group)
        return View(name, shape, format, entry, rows, columns, undo)

    def _shaped(self, name: str, shape: tuple[int, ...]) -> Entry:
        if not (entry := self._entries.get(name)):
            raise ValueError(f"{self.name} lacks the tensor {name}")
        if entry.shape != shape:
            raise ValueError(
                f"{self.name}: tensor {name} has shape {list(entry.shape)}, but its metadata "
                f"calls for {list(shape)}"
            )
        return entry

    def _rows(self, tensor: View, rows: Rows) -> Weight:
        weight = read_rows_of(tensor.entry, tensor.shape[1], rows)
        if (order := tensor.columns) is None:
            return weight
        if not (format := tensor.format):
            return values_of(weight).view(len(weight), len(order), -1)[:, order].flatten(1)
        assert isinstance(weight, QuantizedWeight)
        # Where a run is less than a group, each of its parts gets a copy of the group's scale.
        copies, run = weight.format.group // format.group, tensor.shape[1] // len(order)
        shared = {name: getattr(weight, name) for name in ("scales", "minimums")}
        own = {
            n: part.repeat_interleave(copies, 1) for n, part in shared.items() if part is not None
        }
        weight = replace(weight, format=format, **own)
        runs = (range(at * run, (at + 1) * run) for at in order.tolist())
        return QuantizedWeight.joined(list(map(weight.columns, runs)), 1)

    def _tell_of_widening(self, views: list[View]) -> None:
        wider = [
            view
            for view in views
            if len(view.shape) == 2
            and (not is_native(view.entry.type) or (format_of(view.entry.type) and not view.format))
        ]
        if not wider:
            return
        for entry in {view.entry.type: view.entry for view in wider}.values():
            read_rows_of(entry, entry.shape[-1], range(1))  # refuses a type that cannot be decoded
        types = ", ".join(sorted({view.entry.type.name for view in wider}))
        stored = sum(view.entry.bytes_for(math.prod(view.shape)) for view in wider)
        held = sum(v.shape[0] * row_bytes(v.format, torch.bfloat16, v.shape[1]) for v in wider)
        warn_once(
            f"{self.name}: its {types} weights are decoded to a wider format, so they take "
            f"{held / 1e6:,.1f} MB of memory and not {stored / 1e6:,.1f} MB, and run more slowly."
        )


def _decoded(entry: Entry) -> Tensor:
    width = entry.shape[-1]
    whole = read_rows_of(entry, width, range(entry.size // width))
    return values_of(whole, torch.float32).view(entry.shape)
