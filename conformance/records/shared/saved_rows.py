"""The sampler's rows as JSON in a uint8 tensor, so that they can be among a case's inputs."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....reference.sampling.sample_row import SampleRow
from ....reference.sampling.sampling_params import as_data, from_data, integer


def rows_as_bytes(rows: Sequence[SampleRow]) -> Tensor:
    states = [
        {
            "params": as_data(row.params) | {"structured_outputs": None},  # the mask stands for it
            "prompt": sorted(row.prompt),
            "output": row.output,
            "stop_ids": sorted(row.stop_ids),
            "bad_words": row.bad_words,
            "key": row.key,
            "mask": row.mask and row.mask.hex(),
        }
        for row in rows
    ]
    return torch.frombuffer(bytearray(json.dumps(states).encode()), dtype=torch.uint8)


def rows_from_bytes(data: Tensor, vocab_size: int) -> list[SampleRow]:
    return [_SavedRow(state, vocab_size) for state in json.loads(data.numpy().tobytes())]


class _SavedRow(SampleRow):
    """Good for one draw, whose key it was given."""

    def __init__(self, state: dict[str, Any], vocab_size: int) -> None:
        super().__init__(
            from_data(state["params"]),
            vocab_size,
            state["prompt"],
            seed=0,
            eos_token_ids=state["stop_ids"],
            bad_word_ids=state["bad_words"],
        )
        for token in state["output"]:
            self.append(token)
        if mask := state.get("mask"):
            self.mask = bytes.fromhex(mask)
        self._key = integer("key", state["key"], 0, 2**64 - 1)

    @property
    def key(self) -> int:
        return self._key
