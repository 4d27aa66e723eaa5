"""Weight matrices packed into the panels that csrc/abi.h describes."""

import torch
from torch import Tensor

from ..tensors import rows
from .abi import CONSTANTS
from .call import Call
from .memory import lazy_zeros

WIDTH = CONSTANTS["kPanelWidth"]
CHUNK = CONSTANTS["kChunk"]


def round_up(n: int, step: int) -> int:
    return -(-n // step) * step


class Panels:
    """`count` matrices of one shape, zero until they are written."""

    def __init__(self, count: int, out_features: int, in_features: int, dtype: torch.dtype) -> None:
        self.in_features = in_features
        self.features = round_up(out_features, WIDTH)
        depth = round_up(in_features, CHUNK)
        pair = 2 if dtype == torch.bfloat16 else 1
        data = lazy_zeros(count * self.features * depth * dtype.itemsize)
        self.data = data.view(dtype).view(count, self.features // WIDTH, depth // pair, WIDTH, pair)
        self._mapped = False

    def write(self, matrix: int, weight: Tensor, first: int, run: int = WIDTH) -> None:
        """Packs `weight`'s rows from feature `first` on, `run` of them in every WIDTH features."""
        last = len(weight) - 1
        if first < 0 or first + last // run * WIDTH + last % run >= self.features:
            raise ValueError(f"{len(weight)} rows from row {first} do not fit in the weight")
        source = rows("weight", weight.contiguous(), self.data.dtype, len(weight), self.in_features)
        if not self._mapped:
            # One matrix lies in one or two huge pages, so packing would have a single thread clear
            # them while the others wait. This has every thread map its share of all the matrices.
            self.data.zero_()
            self._mapped = True
        Call(
            "vk_pack",
            "PackArgs",
            source=source,
            panels=self.data[matrix],
            rows=len(source),
            in_features=self.in_features,
            source_stride=source.stride(0),
            first=first,
            run=run,
            run_stride=WIDTH,
            dtype=source.dtype,
        )()

    def read(self, matrix: int, features: Tensor) -> Tensor:
        """The rows of these output features, unpacked."""
        picked = self.data[matrix][features // WIDTH, :, features % WIDTH]
        return picked.flatten(1)[:, : self.in_features]
