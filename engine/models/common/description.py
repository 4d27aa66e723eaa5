"""What a family makes of a config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from ...blocks.block import Block
from ...blocks.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Description:
    model_type: str
    vocabulary: Vocabulary
    #: In the order in which they add to the residual stream.
    blocks: Sequence[Block]
    layers: int
    #: As config.json has it.
    dtype: torch.dtype | None
    max_positions: int
    #: What would give it more positions, if that were implemented.
    positions_limited_by: str | None
    #: Matches the tensors that have no part in the logits of text.
    harmless_tensors: str = ""
    #: Other starts of tensors' names that transformers writes, each with the one that blocks use.
    renamed: Mapping[str, str] = field(default_factory=dict)
    #: The values of quant_method whose names for its tensors are known.
    quant_methods: Sequence[str] = ("compressed-tensors", "fp8", "awq", "gptq")
