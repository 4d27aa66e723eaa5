"""Prometheus metrics. Their names are vLLM's, with our prefix and "device" for "gpu"."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.registry import Collector

from ..engine.metrics.stats import Load, StepStats
from ..engine.runtime.request import Completion
from .settings import Settings

_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_REASONS = "stop", "length", "abort", "error"


class Metrics:
    def __init__(self, settings: Settings, load: Callable[[], Load]) -> None:
        bare = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, registry=bare)

        def histogram(name: str, meaning: str) -> Histogram:
            buckets = [round(b, 4) for b in (_SECONDS if name.endswith("seconds") else _TOKENS)]
            return Histogram(name, meaning, buckets=buckets, registry=bare)

        def gauge(name: str, meaning: str, read: Callable[[], Any]) -> None:
            Gauge(name, meaning, registry=bare).set_function(read)

        gauge("num_requests_running", "Sequences that hold KV blocks.", lambda: load().running)
        gauge("num_requests_waiting", "Sequences in the queue.", lambda: load().waiting)
        gauge("kv_cache_usage_perc", "Share of KV blocks held, 0 to 1.", lambda: load().kv_usage)
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self._generated = counter("generation_tokens", "Tokens generated.")
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked up in the cache.")
        self._hits = counter("prefix_cache_hits", "Prompt tokens found in the cache.")
        self._preemptions = counter("num_preemptions", "Sequences freed, to be computed again.")
        self._drafts = counter("spec_decode_num_drafts", "Steps of a sequence that had drafts.")
        self._drafted = counter("spec_decode_num_draft_tokens", "Tokens drafted.")
        self._accepted = counter(
            "spec_decode_num_accepted_tokens", "Drafted tokens that were kept."
        )
        self._flops = counter("estimated_flops_per_device", "FLOPs of matrix products.")
        self._read = counter("estimated_read_bytes_per_device", "Bytes of weights and KV read.")
        self._written = counter("estimated_write_bytes_per_device", "Bytes of KV written.")
        self._ended = counter("request_success", "Sequences that ended.", "finished_reason")
        self._first = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._gap = histogram("inter_token_latency_seconds", "From one token to the next.")
        self._whole = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queue = histogram("request_queue_time_seconds", "From arrival to the first step.")
        self._prefill = histogram("request_prefill_time_seconds", "From first step to first token.")
        self._decode = histogram("request_decode_time_seconds", "From first token to last.")
        self._prompt_length = histogram("request_prompt_tokens", "A sequence's prompt tokens.")
        self._length = histogram("request_generation_tokens", "A sequence's generated tokens.")
        for reason in _REASONS:
            self.ended(reason, 0)

        self._registry = CollectorRegistry()
        labels = {"model_name": settings.served_model_name}
        self._registry.register(_Renamed(bare, "verikern_", "device", labels))
        if settings.enable_vllm_metric_names:
            self._registry.register(_Renamed(bare, "vllm:", "gpu", labels | {"engine": "0"}))
        ProcessCollector(registry=self._registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def ended(self, reason: str, count: int = 1) -> None:
        self._ended.labels(reason).inc(count)

    def record(self, step: StepStats) -> None:
        self._generated.inc(step.generated_tokens)
        self._preemptions.inc(step.preemptions)
        self._drafts.inc(step.drafts)
        self._drafted.inc(step.draft_tokens)
        self._accepted.inc(step.accepted_tokens)
        self._flops.inc(step.cost.flops)
        self._read.inc(step.cost.read_bytes)
        self._written.inc(step.cost.written_bytes)
        for asked, found in step.prefix_lookups:
            self._queries.inc(asked)
            self._hits.inc(found)
        for seq in step.opened:
            assert seq.first_token_time is not None
            self._prompt.inc(seq.prompt_length)
            self._first.observe(seq.first_token_time - seq.request.metrics.arrival_time)
        for gap in step.token_gaps:
            self._gap.observe(gap)
        for seq in step.drew:
            if seq.finish_reason:
                self.ended("stop" if seq.finish_reason == "tool_calls" else seq.finish_reason)
                self._record_finished(seq)

    def _record_finished(self, seq: Completion) -> None:
        arrival, start = seq.request.metrics.arrival_time, seq.start_time
        if start and (first := seq.first_token_time) and (last := seq.last_token_time):
            self._whole.observe(last - arrival)
            self._queue.observe(start - arrival)
            self._prefill.observe(first - start)
            self._decode.observe(last - first)
            self._prompt_length.observe(seq.prompt_length)
            self._length.observe(len(seq.tokens) - seq.prompt_length)


class _Renamed(Collector):
    def __init__(self, bare: Collector, prefix: str, device: str, labels: dict[str, str]) -> None:
        self._bare, self._prefix, self._device, self._labels = bare, prefix, device, labels

    def collect(self) -> Iterator[Metric]:
        for family in self._bare.collect():
            renamed = Metric(self._name(family.name), family.documentation, family.type)
            for sample in family.samples:
                if not sample.name.endswith("_created"):
                    labels = self._labels | sample.labels
                    renamed.add_sample(self._name(sample.name), labels, sample.value)
            yield renamed

    def _name(self, bare: str) -> str:
        return self._prefix + bare.replace("device", self._device)
