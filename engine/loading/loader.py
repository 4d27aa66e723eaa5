"""Builds each block's kernels, and moves the checkpoint's tensors into them one at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...ops.weights import Converter
from ...reference.formats.weight_formats import Weight, values_of
from ...reference.ops.quantize import QuantizeSpec
from ..blocks.param import COLUMNS, ROWS, Cut, Param
from ..blocks.rotary import Rotary, RotaryTable
from ..checkpoint.checkpoint import Checkpoint
from ..metrics.progress import Progress
from ..parallel.ranks import Ranks
from ..planning.kernels import Kernels
from ..planning.plan import BlockPlan, Plan
from ..runtime.decoder import Decoder, Loaded


def load_decoder(
    plan: Plan, checkpoint: Checkpoint, kernels: Kernels, ranks: Ranks | None
) -> Decoder:
    reader, blocks = Loader(plan, checkpoint, kernels), []
    total, shown = sum(one.size for one in plan.blocks), False if plan.place.rank else None
    with Progress("Loading", total, "weights", shown=shown, delay=0.5, unit_scale=True) as progress:
        for one in plan.blocks:
            blocks.append(reader.load(one))
            progress.update(one.size)
    growing = [table.fill_to for table in reader.tables.values()]
    return Decoder(blocks, plan.dtype, plan.device, ranks, growing)


class Loader:
    """It is also the `Reader` that parts load from."""

    def __init__(self, plan: Plan, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self.device, self.dtype, self._kernels = plan.device, plan.dtype, kernels
        self.tables: dict[Rotary, RotaryTable] = {}
        self._checkpoint, self._weights, self._length = checkpoint, plan.weights, plan.max_model_len
        # The planned length may have been cut to fit the memory, and no result may depend on that.
        self._asked = plan.options.max_model_len or plan.description.max_positions
        self._quantizers = {
            name: kernels.build(QuantizeSpec(name), name, None) for name in plan.weights.conversions
        }

    def load(self, one: BlockPlan) -> Loaded:
        parts = {}
        for name, part in one.parts.items():
            built = [self._kernels.build(spec, name, one.block.layer) for spec in one.specs[name]]
            parts[name] = part.load(built, self)
        return Loaded(one.block, parts)

    def vector(self, param: Param) -> Tensor:
        values = values_of(self._whole(param)).to(self.device, torch.float32, copy=True)
        return values.zero_() if param.zeroed else values.contiguous()

    def matrix(self, param: Param) -> Weight:
        return self.converted(param, self._whole(param))

    def slabs(self, param: Param) -> Iterator[tuple[int, Weight]]:
        origin, tensor = self._weights.found[param.key]
        if origin.cut or param.order:
            yield 0, self.matrix(param)
            return
        kept = {ROWS: range(param.shape[ROWS]), COLUMNS: range(param.shape[COLUMNS])}
        rows, columns = (kept | dict([param.share] if param.share else [])).values()
        for first, slab in self._checkpoint.slabs(tensor):
            start, stop = max(rows.start, first), min(rows.stop, first + len(slab))
            if start < stop:
                own = _cut(slab[start - first : stop - first], Cut(COLUMNS, columns))
                yield start - rows.start, self.converted(param, own)

    def table(self, rotary: Rotary) -> RotaryTable:
        if rotary not in self.tables:
            self.tables[rotary] = RotaryTable(rotary.up_to(self._asked), self._length, self.device)
        return self.tables[rotary]

    def _whole(self, param: Param) -> Weight:
        origin, tensor = self._weights.found[param.key]
        values = _cut(self._checkpoint.read(tensor, origin.expert), origin.cut)
        return _cut(values[torch.tensor(param.order)] if param.order else values, param.share)

    def converted(self, param: Param, matrix: Weight) -> Weight:
        format, name = self._weights.formats[param.key], self._weights.found[param.key].origin.name
        convert = Converter(self.dtype, self._quantizers.get(format.code.name) if format else None)
        return convert(f"tensor {name}", matrix if format else values_of(matrix))


def _cut(values: Weight, cut: Cut | None) -> Weight:
    """A quantized matrix keeps its codes and scales, so it is cut between bytes and groups."""
    if not cut or len(cut.kept) == values.shape[cut.axis]:
        return values
    start, stop, step = cut.kept.start, cut.kept.stop, cut.kept.step
    if cut.axis == ROWS:
        return values[start:stop:step]
    if isinstance(values, Tensor):
        return values[:, start:stop:step]
    return values.columns(cut.kept)
