"""A checkpoint in safetensors files, whose tensors are each plain or quantized."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ...ops.catalog import CPU
from ...reference.formats.weight_formats import QuantizedWeight, Weight, WeightFormat
from ...registry import UnsupportedError, warn_once
from .checkpoint import Tensors
from .files import FLOATS, TensorFiles
from .inventory import check_inventory
from .packings import Packing, Part
from .quantization import Quantization

#: How the names of packed codes end.
_PACKED = "_proj.qweight", "_proj.weight_packed", "_proj_blocks"
# Below an attention module, as different exporters name the scales of the key and the value.
_KV_SCALES = (
    ("k_scale", "v_scale"),
    ("attn.k_scale", "attn.v_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("kv_scale", "kv_scale"),
)


@dataclass(frozen=True)
class Stored:
    """One tensor, under the name and the shape that it has unquantized."""

    name: str
    shape: tuple[int, ...]
    packing: Packing | None
    #: Whether, unless it is quantized, the files swap its last two dimensions.
    transposed: bool

    @property
    def format(self) -> WeightFormat | None:
        try:
            return self.packing.format(self.shape[-1]) if self.packing else None
        except UnsupportedError as error:
            raise UnsupportedError(f"{self.name}: {error}") from None

    @property
    def parts(self) -> list[Part]:
        """What the files must have for it."""
        if self.packing:
            return list(self.packing.parts(self.name, self.shape).values())
        shape = self.shape
        stored = (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape
        return [Part(self.name, stored, tuple(FLOATS))]


class Safetensors(Tensors[Stored]):
    """Without `files` it says what config.json leads one to expect, and has nothing to read."""

    def __init__(
        self,
        name: str,
        quantization: Quantization | None,
        dtype: torch.dtype | None,
        files: TensorFiles | None,
    ) -> None:
        self.name, self.quantization, self.files = name, quantization, files
        self.has_files = files is not None
        self._entries = entries = files.entries if files else {}
        self._names = {re.sub(r"\.(qweight|weight_packed)$", ".weight", name) for name in entries}
        if not quantization and (packed := next((n for n in entries if n.endswith(_PACKED)), None)):
            raise ValueError(
                f"tensor {packed} is quantized, but config.json has no quantization_config "
                "that says how"
            )
        plain = [entry for entry in entries.values() if entry.dtype in FLOATS]
        if plain and not dtype:
            dtype = FLOATS[max(plain, key=lambda entry: math.prod(entry.shape)).dtype]
        #: As config.json says, or else that of the largest plain tensor.
        self.dtype = dtype
        self._last: tuple[tuple[str, int | None], Weight] | None = None

    def has(self, name: str) -> bool:
        return name in self._names

    def find(self, name: str, shape: tuple[int, ...], kind: str | None, transposed: bool) -> Stored:
        return Stored(name, shape, self._packing(name, shape, kind) if kind else None, transposed)

    def alike(self, tensors: Sequence[Stored]) -> Sequence[Stored]:
        """The same, read with one dtype for their scales. fp32 holds each of the others exactly."""
        if len({one.packing.scale_dtype for one in tensors if one.packing}) < 2:
            return tensors
        return [
            replace(one, packing=one.packing and replace(one.packing, scale_dtype=torch.float32))
            for one in tensors
        ]

    def check(
        self, needed: Collection[Stored], spare: Collection[str], harmless: str, model_type: str
    ) -> None:
        if not self.files:
            return
        optional = {*spare, *filter(re.compile(harmless).fullmatch, self._entries)}
        check_inventory(self.files, needed, optional, model_type)
        if self.quantization and not any(tensor.packing for tensor in needed):
            warn_once(
                f"{self.name} has a quantization_config, but no quantized tensors, and runs "
                "unquantized; without that entry in config.json, quantization= can convert it."
            )

    def slabs(self, tensor: Stored) -> Iterator[tuple[int, Weight]]:
        assert self.files
        if tensor.packing:
            return tensor.packing.slabs(self.files, tensor.name, tensor.shape)
        return self.files.slabs(tensor.name)

    def read(self, tensor: Stored, expert: int | None = None) -> Weight:
        """The last is kept, as it may hold several parameters."""
        assert self.files
        if self._last and self._last[0] == (tensor.name, expert):
            return self._last[1]
        index, self._last = () if expert is None else (expert,), None
        whole: Weight
        if format := tensor.format:
            assert tensor.packing
            whole = QuantizedWeight.empty(format, tensor.shape[-2:], CPU)
            for first, slab in tensor.packing.slabs(self.files, tensor.name, tensor.shape, *index):
                whole[first : first + len(slab)] = slab
        else:
            whole = self.files.read(tensor.name, *index)
            whole = whole.T if tensor.transposed else whole
        self._last = (tensor.name, expert), whole
        return whole

    def close(self) -> None:
        self._last = None
        if self.files:
            self.files.close()

    def differ(self, one: str, other: str) -> bool:
        if not (self.files and self.has(one) and self.has(other)):
            return False
        entries = [self._entries.get(name) for name in (one, other)]
        shapes = [entry.shape if entry and entry.dtype in FLOATS else () for entry in entries]
        if shapes[0] != shapes[1] or len(shapes[0]) != 2 or 0 in shapes[0]:
            return True
        slabs = zip(self.files.slabs(one), self.files.slabs(other), strict=True)
        return not all(torch.equal(a, b) for (_, a), (_, b) in slabs)

    def kv_scale_names(self, module: str) -> list[str]:
        pairs = ([f"{module}.{name}" for name in pair] for pair in _KV_SCALES)
        return next((pair for pair in pairs if any(name in self._entries for name in pair)), [])

    def kv_scales(self, module: str) -> tuple[float, float] | None:
        scales = []
        for name in self.kv_scale_names(module):
            assert self.files
            if name not in self._entries:
                raise ValueError(f"{self.name} lacks the tensor {name}, though it has its twin")
            if math.prod(self._entries[name].shape) != 1:
                raise UnsupportedError(
                    f"tensor {name}: only one KV scale for a layer is implemented"
                )
            scales.append(float(self.files.read(name).float()))
            if not 1e-30 < scales[-1] < 1e30:
                raise ValueError(f"tensor {name} must be a positive scale, not {scales[-1]}")
        return (scales[0], scales[1]) if scales else None

    def _packing(self, name: str, shape: tuple[int, ...], kind: str) -> Packing | None:
        """Exporters leave modules out without saying so, and the files have the last word."""
        if not (quantization := self.quantization):
            return None
        entries, said = self._entries, quantization.rule(name.removesuffix(".weight"), kind)
        is_float = name in entries and entries[name].dtype in FLOATS
        if entries and (said or not is_float):
            for packing in filter(None, (said, *quantization.packings)):
                if scales := entries.get(packing.parts(name, shape)["scales"].name):
                    dtype = FLOATS.get(scales.dtype, packing.scale_dtype)
                    return replace(packing, scale_dtype=dtype)
        if is_float or not said:
            return None
        return said if said.scale_dtype else replace(said, scale_dtype=self.dtype)
