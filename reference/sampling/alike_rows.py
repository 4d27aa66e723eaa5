"""A batch in which every row has the same parameters and no history."""

from collections.abc import Sequence
from typing import overload

import numpy as np
from numpy.typing import NDArray

from . import noise
from .sample_row import SampleRow, draw_seeds
from .sampling_params import SamplingParams


class AlikeRows(Sequence[SampleRow]):
    """They differ at most in their seeds, so a kernel can plan `first` and repeat it with `keys`.

    Another row is made only if it is asked for: making them all can take longer than sampling.
    """

    def __init__(self, params: SamplingParams, vocab_size: int, count: int) -> None:
        seed = 0 if params.greedy else params.seed
        self._count, self._seeds = count, draw_seeds(count) if seed is None else []
        self.first = SampleRow(params, vocab_size, seed=self._seeds[0] if self._seeds else seed)

    def keys(self) -> NDArray[np.uint64] | None:
        """Each row's `key`, or None if they all have the first one's."""
        if not self._seeds:
            return None
        return noise.derive(noise.completion_key(np.array(self._seeds, np.uint64), 0), 0)

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> SampleRow: ...
    @overload
    def __getitem__(self, index: slice) -> list[SampleRow]: ...
    def __getitem__(self, index: int | slice) -> SampleRow | list[SampleRow]:
        places = range(self._count)[index]
        if isinstance(places, range):
            return [self[place] for place in places]
        if not places or not self._seeds:
            return self.first
        return SampleRow(self.first.params, self.first.vocab_size, seed=self._seeds[places])
