"""The log lines that say what the engine is doing."""

import logging
import sys
from collections import deque
from dataclasses import dataclass, field

from ...registry.device import device_label
from ..cache.states import Cost
from ..planning.defaults import DEFAULT_LOG_INTERVAL
from ..planning.options import Options
from .stats import Load, StepStats

_RECENT_PROMPTS = 1000  # that the hit rate is taken over

_logger = logging.getLogger("verikern.stats")
_logger.setLevel(logging.INFO)  # the options decide which lines there are


@dataclass
class _Interval:
    start: float
    prompt_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    cost: Cost = field(default_factory=Cost)


class StatsLog:
    """An interval opens with a step, so an idle engine logs nothing.

    `peak` is the device's bytes and FLOPs a second, if they could be measured.
    """

    def __init__(
        self, options: Options, device_type: str, peak: tuple[float, float] | None = None
    ) -> None:
        self._options, self._label, self._peak = options, device_label(device_type), peak
        self._seconds, self._paced = DEFAULT_LOG_INTERVAL, False
        self._interval: _Interval | None = None
        self._lookups: deque[tuple[int, int]] = deque(maxlen=_RECENT_PROMPTS)
        self._iteration = 0

    def pace(self, seconds: float) -> None:
        """For an owner that calls `tick` while idle: running out of work then ends no interval."""
        self._seconds, self._paced = seconds, True

    def record(self, step: StepStats) -> None:
        self._interval = interval = self._interval or _Interval(step.start)
        interval.prompt_tokens += step.context_tokens
        interval.generated_tokens += step.generated_tokens
        interval.preemptions += step.preemptions
        interval.draft_tokens += step.draft_tokens
        interval.accepted_tokens += step.accepted_tokens
        interval.cost += step.cost
        self._lookups.extend(step.prefix_lookups)
        if self._options.enable_logging_iteration_details:
            _emit(self._iteration_line(step))
        self._iteration += 1
        if self._paced or step.load.running or step.load.waiting:
            self.tick(step.end, step.load)
        else:
            self._close(interval, step.end, step.load)

    def tick(self, now: float, load: Load) -> None:
        if self._interval and now - self._interval.start >= self._seconds:
            self._close(self._interval, now, load)

    def _close(self, interval: _Interval, now: float, load: Load) -> None:
        self._interval = None
        per_second = 1 / (now - interval.start) if now > interval.start else 0
        if not self._options.disable_log_stats:
            _emit(self._stats_line(interval, per_second, load))
        if self._options.enable_mfu_metrics:
            _emit(self._mfu_line(interval.cost, per_second))

    def _stats_line(self, interval: _Interval, per_second: float, load: Load) -> str:
        asked, found = (sum(lookup[i] for lookup in self._lookups) for i in range(2))
        parts = [
            f"Avg prompt throughput: {interval.prompt_tokens * per_second:.1f} tokens/s",
            f"Avg generation throughput: {interval.generated_tokens * per_second:.1f} tokens/s",
            f"Running: {load.running} reqs",
            f"Waiting: {load.waiting} reqs",
            *([f"Preemptions: {interval.preemptions}"] if interval.preemptions else []),
            self._usage(load),
            f"Prefix cache hit rate: {found / max(asked, 1):.1%}",
        ]
        if interval.draft_tokens:
            parts.append(f"Drafts accepted: {interval.accepted_tokens} of {interval.draft_tokens}")
        return ", ".join(parts)

    def _mfu_line(self, cost: Cost, per_second: float) -> str:
        flops, nbytes = cost.flops * per_second, (cost.read_bytes + cost.written_bytes) * per_second
        digits = 3 if 0 < flops < 1e11 else 1  # a few cores would otherwise show 0.0
        line = f"MFU: {flops / 1e12:.{digits}f} TF/s/device {nbytes / 1e9:.1f} GB/s/device"
        if self._peak is None:
            return line
        most_bytes, most_flops = self._peak
        return (
            f"{line}, {flops / most_flops:.1%} of this {self._label}'s measured FLOP rate and "
            f"{nbytes / most_bytes:.1%} of its bandwidth"
        )

    def _iteration_line(self, step: StepStats) -> str:
        return (
            f"Iteration({self._iteration}): {step.context_seqs} context requests, "
            f"{step.context_tokens} context tokens, {step.generation_seqs} generation requests, "
            f"{step.generation_seqs + step.draft_tokens} generation tokens, "
            f"iteration elapsed time: {(step.end - step.start) * 1e3:.2f} ms, "
            f"{self._usage(step.load)}"
        )

    def _usage(self, load: Load) -> str:
        return f"{self._label} KV cache usage: {load.kv_usage:.1%}"


def _emit(line: str) -> None:
    if _logger.hasHandlers():
        _logger.info(line)
    else:  # it was asked for, and logging's last resort would drop it
        print(line, file=sys.stderr)
