"""The device that a model runs on, and the memory that is free there."""

import psutil
import torch

from ...accelerated.cuda.device import why_no_gpu
from ...ops.catalog import CPU
from ...registry import UnsupportedError
from ...registry.cgroup import memory_headroom
from ..parallel.place import Place

#: Of the memory that the weights leave, unless the user asks for more. Other programs need a CPU's.
_KV_SHARES = {"cpu": 0.25, "cuda": 0.5}
_MOST_OF_A_GPU = 0.95  # of what is free: graphs and CUDA's own libraries are not in the plan


def device_for(asked: str | torch.device, place: Place) -> torch.device:
    """A machine's ranks take consecutive GPUs, from the one that was named."""
    kind, _, index = str(asked).partition(":")
    if kind != "cuda":
        return CPU
    if why := why_no_gpu():
        raise UnsupportedError(f"cannot run on {asked}: {why}")
    first, found = int(index or 0), torch.cuda.device_count()
    if first + place.local_ranks > found:
        raise UnsupportedError(
            f"{place.local_ranks} GPUs are needed from cuda:{first} on, and there are {found}"
            if place.local_ranks > 1
            else f"there is no {asked}; the last GPU is cuda:{found - 1}"
        )
    return torch.device("cuda", first + place.local_rank)


def free_memory(device: torch.device, place: Place) -> int:
    """What this rank may take."""
    if device.type == "cpu":
        return available_memory() // place.local_ranks
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def allowed_memory(device: torch.device, free: int, utilization: float) -> int:
    """What gpu_memory_utilization allows: a share of a whole GPU, or of a CPU's free memory."""
    if device.type == "cpu":
        return int(free * utilization)
    return int(min(torch.cuda.mem_get_info(device)[1] * utilization, free * _MOST_OF_A_GPU))


def cache_memory(device: torch.device, free: int, taken: int, utilization: float | None) -> int:
    """What the KV cache may have, where the rest of the model has `taken`."""
    if utilization is None:
        return int((free - taken) * _KV_SHARES[device.type])
    return allowed_memory(device, free, utilization) - taken


def available_memory() -> int:
    free, headroom = int(psutil.virtual_memory().available), memory_headroom()
    return free if headroom is None else min(free, headroom)
