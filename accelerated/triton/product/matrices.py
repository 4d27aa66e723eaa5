"""Weight matrices on a device, laid out as `kernels.Weights` describes, and their inputs."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....reference.formats.weight_formats import QuantizedWeight, Weight, WeightFormat
from ...tensors import check_weight
from ..interpreter_safe import launching_on
from ..linear import kernels
from .codes import to_words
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
        self.features, self._width, self._dtype, self._format = features, width, dtype, format
        self._shape = shape = shape_for(format, dtype, 1)
        self._blocks = -(-width // shape.block)
        self.bias = torch.zeros(count, features, dtype=torch.float32, device=device)
        #: With its index.
        self.device = self.bias.device
        new, scales, zeros = self.bias.new_zeros, None, None
        stored = {PLAIN: dtype, SIGNED8: torch.int8}.get(shape.kind, torch.int32)
        codes = new(count, self._blocks, features, shape.stored, dtype=stored)
        if format:
            scales = new(count, features, format.groups(width), dtype=format.scale_dtype)
            zeros = new(scales.shape, dtype=torch.uint8) if format.zero_points else None
        self.weights = Weights(codes, scales, zeros, self.bias, aligned(width))

    def write(self, matrix: int, weight: Weight, first: int = 0, step: int = 1) -> None:
        """Copies `weight`, from any device, to every `step`-th row from `first` on."""
        room = len(range(first, self.features, step)) if first >= 0 else 0
        check_weight(weight, self._format, self._dtype, self._width, room)
        codes, *others = weight.parts if isinstance(weight, QuantizedWeight) else (weight,)
        rows = slice(first, first + step * len(weight), step)
        blocks, stored = (self._blocks, self._shape.stored), self.weights.codes.dtype
        padding = blocks[0] * blocks[1] * stored.itemsize // codes.itemsize - codes.shape[1]
        codes = pad(codes.to(self.device), (0, padding))
        if self._format and stored == torch.int32:
            codes = to_words(codes, self._format.code.bits)
        codes = codes.view(stored).unflatten(1, blocks)
        self.weights.codes[matrix, :, rows] = codes.transpose(0, 1)
        for mine, part in zip((self.weights.scales, self.weights.zeros), others, strict=False):
            mine[matrix, rows] = part.to(self.device)

    def read(self, ids: Tensor) -> Tensor:
        """These rows, counted through all the matrices; in fp32 if they are quantized."""
        ids = ids.to(self.device).contiguous()
        dtype = torch.float32 if self._format else self._dtype
        out = self.bias.new_empty((*ids.shape, self._width), dtype=dtype)
        if programs := ids.numel() * -(-self._blocks // kernels.BLOCKS.value):
            sizes = len(self.bias), self.features, self._width
            with launching_on(self.device):
                kernels.unpack[(programs,)](
                    self.weights, ids, out, *sizes, self._shape, enable_fp_fusion=True
                )
        return out

    def inputs(self, x: Tensor) -> Inputs:
        """`x` as the product reads it. Its rows have the matrices' width, or zeros up to depth."""
        depth = self.weights.depth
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
