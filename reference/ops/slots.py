"""How the ops with a recurrent state address it.

Their tokens are the runs of several sequences one after another, each `query_lens` long; a run may
be empty. Before a run, its state is that of slot `loads[seq]`, or zeros if that is -1. After token
t the state is written to slot `saves[t]`, unless that is -1. A sequence may save to the slot that
it loads, and to one slot many times; but no other sequence may load or save a slot that it saves
to.
"""

from torch import Tensor


def run_lengths(states: Tensor, loads: Tensor, saves: Tensor, query_lens: Tensor) -> list[int]:
    """`query_lens`, once all the indices have been checked."""
    lengths: list[int] = query_lens.tolist()
    if min(lengths, default=0) < 0 or sum(lengths) != len(saves):
        raise ValueError(f"query_lens must be lengths that add up to the {len(saves)} tokens")
    for name, slots in (("loads", loads), ("saves", saves)):
        if ((slots < -1) | (slots >= len(states))).any():
            raise ValueError(f"{name} has a slot out of range: there are {len(states)}")
    return lengths
