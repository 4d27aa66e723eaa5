"""Counts a request's denoising steps by watching what runs."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .patching import replaced


class StepCounter:
    """A step ends when the scheduler steps. It was skipped if any of `blocks` was left out."""

    def __init__(self, pipeline: Any, blocks: Sequence[torch.nn.Module]) -> None:
        self._pipeline, self._blocks = pipeline, blocks
        self._left_out = 0  # in this step
        self.forwards = self.computed_steps = self.skipped_steps = self.skipped_blocks = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        scheduler, transformer = self._pipeline.scheduler, self._pipeline.transformer
        step = scheduler.step

        @functools.wraps(step)
        def counted_step(*args: Any, **kwargs: Any) -> Any:
            self._end_step()
            return step(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(scheduler, "step", counted_step))
            if self._blocks:
                stack.enter_context(transformer.register_forward_pre_hook(self._begin_forward))
            for block in self._blocks:
                stack.enter_context(block.register_forward_pre_hook(self._begin_block))
            yield

    def _begin_forward(self, *_: object) -> None:
        self.forwards += 1
        self._left_out += len(self._blocks)

    def _begin_block(self, *_: object) -> None:
        self._left_out -= 1

    def _end_step(self) -> None:
        if self._left_out:
            self.skipped_steps += 1
            self.skipped_blocks += self._left_out
        else:
            self.computed_steps += 1
        self._left_out = 0
