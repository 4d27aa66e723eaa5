"""Where this process stands among those that share a model."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    rank: int = 0
    ranks: int = 1
    #: The same, among the ranks on this machine.
    local_rank: int = 0
    local_ranks: int = 1
    #: Whether torchrun started the ranks. Otherwise rank 0 starts the others.
    launched: bool = False
    #: For a worker of rank 0's, the folder in which they meet.
    meeting: str | None = None


def place_for(ranks: int) -> Place:
    if ranks == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        return Place(ranks=ranks, local_ranks=ranks)
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    rank, started, local_rank, local_ranks = (int(os.environ[name]) for name in names)
    if started != ranks:
        raise ValueError(f"tensor_parallel_size is {ranks}, but torchrun started {started} ranks")
    return Place(rank, ranks, local_rank, local_ranks, launched=True)
