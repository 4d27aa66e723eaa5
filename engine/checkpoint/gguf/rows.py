"""Reads rows of a tensor in a GGUF file."""

import mmap

import torch
from torch import Tensor

from ....reference.formats.weight_formats import Weight
from ....registry import UnsupportedError
from .blocks import read_rows
from .header import Entry

Rows = range | Tensor


def read_rows_of(entry: Entry, width: int, rows: Rows) -> Weight:
    """Only what is read is mapped, and only until the result is dropped."""
    first, last = (rows[0], rows[-1]) if isinstance(rows, range) else map(int, rows.aminmax())
    row_bytes = entry.bytes_for(width)
    start, count = entry.offset + first * row_bytes, (last + 1 - first) * row_bytes
    before = start % mmap.ALLOCATIONGRANULARITY
    try:
        with entry.path.open("rb") as file:
            mapped = mmap.mmap(
                file.fileno(), before + count, offset=start - before, access=mmap.ACCESS_COPY
            )
        raw = torch.frombuffer(mapped, dtype=torch.uint8, offset=before).view(-1, row_bytes)
        return read_rows(entry.type, raw if isinstance(rows, range) else raw[rows - first])
    except NotImplementedError:
        raise UnsupportedError(
            f"{entry.path}: tensor {entry.name} is {entry.type.name}, which is not implemented"
        ) from None
    except ValueError as error:
        raise ValueError(
            f"{entry.path} is damaged in tensor {entry.name} ({error}); fetch it again"
        ) from None
