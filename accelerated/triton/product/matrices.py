"""Weight matrices on a device, laid out as `kernels.Weights` describes, and their inputs."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....reference.formats.weight_formats import QuantizedWeight, Weight, WeightFormat
from ...tensors import check_weight
from ..interpreter_safe import launching_on
from ..linear import kernels
from .codes import squeezed, to_words
from .kernels import Inputs, Weights
from .shape import ALIGNMENT, PLAIN, SIGNED8, Shape, aligned, shape_for


class Matrices:
    """`count` matrices [features, width] and their biases, all zero until they are written."""

    def __init__(
        self,
        count: int,
        features: int,
        width: int,
        dtype: torch.dtype,
        format: WeightFormat | None,
        device: torch.device,
    ) -> None:
        self.features, self._width, self._dtype, self.format = features, width, dtype, format
        self._shape = shape = shape_for(format, dtype, 1)
        self._blocks = -(-width // shape.block)
        self.bias = torch.zeros(count, features, dtype=torch.float32, device=device)
        #: With its index.
        self.device = self.bias.device
        new, self._order = self.bias.new_zeros, None
        stored = {PLAIN: dtype, SIGNED8: torch.int8}.get(shape.kind, torch.int32)
        codes = new(count, self._blocks, features, shape.stored, dtype=stored)
        parts: dict[str, Tensor | None] = dict.fromkeys(Weights._fields)
        if shape.high_bits:
            parts["high"] = new(codes.shape, dtype=(torch.int8, torch.int16)[shape.high_bits - 1])
        if format:
            empty = QuantizedWeight.empty(format, (0, width), device)
            for name, part in self._factors(empty).items():
                parts[name] = new(count, features, part.shape[1], dtype=part.dtype)
            if empty.order is not None:
                self._order = empty.order.long().repeat(count, 1)
        self.weights = Weights(
            **parts | {"codes": codes, "bias": self.bias, "depth": aligned(width)}
        )

    def write(self, matrix: int, weight: Weight, first: int = 0, step: int = 1) -> None:
        """Copies `weight`, from any device, to every `step`-th row from `first` on."""
        room = len(range(first, self.features, step)) if first >= 0 else 0
        check_weight(weight, self.format, self._dtype, self._width, room)
        rows, shape = slice(first, first + step * len(weight), step), self._shape

        def put(mine: Tensor, own: Tensor) -> None:
            blocks = own.view(mine.dtype).unflatten(1, (self._blocks, shape.stored))
            mine[matrix, :, rows] = blocks.transpose(0, 1)

        if isinstance(weight, Tensor):
            return put(self.weights.codes, self._padded(weight.to(self.device)))
        code = weight.format.code
        codes = self._padded(code.unpack(weight.codes.to(self.device)))
        if shape.high_bits:
            put(self.weights.high, squeezed(to_words(codes >> 4, 4), shape.high_bits))
            codes = codes & 15
        put(
            self.weights.codes,
            codes if shape.kind == SIGNED8 else to_words(codes, code.bits // 4 * 4),
        )
        for name, part in self._factors(weight).items():
            getattr(self.weights, name)[matrix, rows] = part.to(self.device)
        if self._order is not None and weight.order is not None:
            self._order[matrix] = weight.order[0].to(self.device)

    def _padded(self, codes: Tensor) -> Tensor:
        return pad(codes, (0, self._blocks * self._shape.block - codes.shape[1])).contiguous()

    def _factors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        """By the names that `Weights` gives them."""
        subscales, seconds = weight.subscales, weight.subminimums
        if subscales is not None and self._shape.subscales == 2:
            both = pad(subscales, (0, subscales.shape[1] % 2))
            subscales, seconds = both[:, 0::2], both[:, 1::2]
        offsets = weight.minimums if weight.zeros is None else weight.zeros
        parts = {
            "scales": weight.scales,
            "offsets": offsets,
            "subscales": subscales,
            "seconds": seconds,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def read(self, ids: Tensor) -> Tensor:
        """These rows, counted through all the matrices; in fp32 if they are quantized."""
        ids = ids.to(self.device).contiguous()
        dtype = torch.float32 if self.format else self._dtype
        out = self.bias.new_empty((*ids.shape, self._width), dtype=dtype)
        if programs := ids.numel() * -(-self._blocks // kernels.BLOCKS.value):
            sizes = len(self.bias), self.features, self._width
            with launching_on(self.device):
                kernels.unpack[(programs,)](
                    self.weights, ids, out, *sizes, self._shape, enable_fp_fusion=True
                )
        if self._order is not None:
            out = out.scatter(-1, self._order[self._among(ids // self.features)], out)
        return out

    @property
    def reordered(self) -> bool:
        return self._order is not None

    def _among(self, matrices: Tensor) -> Tensor:
        return matrices.clamp(0, len(self.bias) - 1).long()

    def inputs(self, x: Tensor, matrices: Tensor | None = None) -> Inputs:
        """`x` as the product reads it. Its rows have the matrices' width, or zeros up to depth.

        If they are reordered, `matrices` says which one each row is for; by default, each in turn.
        """
        depth = self.weights.depth
        if self._order is not None:
            turns = len(x) // len(self._order), 1
            order = (
                self._order.repeat(turns)
                if matrices is None
                else self._order[self._among(matrices)]
            )
            x = x.gather(1, order)
        if x.shape[1] != depth or x.stride(0) % ALIGNMENT or x.data_ptr() % ALIGNMENT:
            given, x = x, x.new_zeros(len(x), depth)
            x[:, : given.shape[1]] = given
        inputs = Inputs(x, x.stride(0), None)
        if not self._shape.integer:
            return inputs
        scales = self.bias.new_empty(len(x), self._blocks)
        operand = torch.int8 if self._shape.kind == SIGNED8 else torch.float16
        quantized = Inputs(x.new_empty(x.shape, dtype=operand), depth, scales)
        kernels.to_int8[(-(-scales.numel() // kernels.BLOCKS.value),)](
            inputs, quantized, depth, scales.numel(), self._shape.block, enable_fp_fusion=False
        )
        return quantized

    def grid(self, tiles: int, shape: Shape) -> tuple[int]:
        """For this many tiles of tokens."""
        return (tiles * -(-self.features // shape.features),)
