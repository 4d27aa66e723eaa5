"""What the kernels share that carry a state from token to token."""

from torch import Tensor


def run_fields(
    states: Tensor, loads: Tensor, saves: Tensor, query_lens: Tensor
) -> dict[str, Tensor | int]:
    """The fields that say where each sequence's state comes from, and where it goes."""
    return {
        "states": states,
        "loads": loads,
        "saves": saves,
        "query_lens": query_lens,
        "seqs": len(loads),
        "slots": len(states),
        "state_stride": states.stride(0),
        "load_stride": loads.stride(0),
    }
