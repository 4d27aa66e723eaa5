"""Large CPU buffers."""

import contextlib
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def lazy_zeros(nbytes: int) -> Tensor:
    """Zeroed bytes that take up memory only once touched, in huge pages where Linux gives them."""
    if nbytes < _HUGE_PAGE // 8:
        return torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
    try:
        region = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"could not reserve {nbytes:,} bytes: {error}") from None
    data = torch.frombuffer(region, dtype=torch.uint8)
    start = -data.data_ptr() % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    return data[start : start + nbytes]
