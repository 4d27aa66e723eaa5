"""/metrics, and the server's periodic line."""

import time

import pytest
from served import serve, wait_for
from tiny_models import random_ids

from verikern.engine.metrics.cost import CostModel

VLLM_NAMES = [
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "prompt_tokens_total",
    "generation_tokens_total",
    "prefix_cache_queries_total",
    "prefix_cache_hits_total",
    "num_preemptions_total",
    "estimated_flops_per_gpu_total",
    "estimated_read_bytes_per_gpu_total",
    "estimated_write_bytes_per_gpu_total",
    "time_to_first_token_seconds_sum",
    "inter_token_latency_seconds_sum",
]
TWO_TOKENS = {"prompt": random_ids(70), "max_tokens": 2, "ignore_eos": True}


def test_the_counts_of_two_requests(tiny):
    with serve(tiny("hybrid")) as http:
        start = time.monotonic()
        for _ in range(2):
            http.answer(**TWO_TOKENS)
        elapsed, costs = time.monotonic() - start, CostModel(http.engine.plan)
        steps = [(70, 70), (1, 71), (6, 70), (1, 71)]
        cost = sum((costs.forward([span]) for span in steps), costs.head(1) + costs.head(1))
        cost += costs.head(1) + costs.head(1)
        expected = {
            "prompt_tokens_total": 140,
            "generation_tokens_total": 4,
            "prefix_cache_queries_total": 140,
            "prefix_cache_hits_total": 64,
            "num_preemptions_total": 0,
            "kv_cache_usage_perc": 0,
            "time_to_first_token_seconds_count": 2,
            "inter_token_latency_seconds_count": 2,
            "request_prompt_tokens_sum": 140,
            "request_generation_tokens_sum": 4,
            "estimated_flops_per_device_total": cost.flops,
            "estimated_read_bytes_per_device_total": cost.read_bytes,
            "estimated_write_bytes_per_device_total": cost.written_bytes,
        }
        assert {name: http.metric(name, model_name="tiny/model") for name in expected} == expected
        assert http.metric("request_success_total", finished_reason="length") == 2
        queue, prefill, decode = (
            http.metric(f"request_{part}_time_seconds_sum")
            for part in ("queue", "prefill", "decode")
        )
        assert http.metric("time_to_first_token_seconds_sum") == pytest.approx(queue + prefill)
        assert http.metric("inter_token_latency_seconds_sum") == pytest.approx(decode)
        whole = http.metric("e2e_request_latency_seconds_sum")
        assert whole == pytest.approx(queue + prefill + decode) and 0 < whole < elapsed
        text = http.get("/metrics").text.lower()
        assert "gpu" not in text and "vllm" not in text


def test_one_flag_adds_the_names_of_vllm(tiny):
    with serve(tiny("dense"), enable_vllm_metric_names=True) as http:
        http.answer(**TWO_TOKENS)
        samples = {sample.name: sample for sample in http.samples()}
    for name in VLLM_NAMES:
        theirs, ours = samples[f"vllm:{name}"], samples[f"verikern_{name.replace('gpu', 'device')}"]
        assert theirs.labels == {"model_name": "tiny/model", "engine": "0"}
        assert theirs.value == ours.value
    assert samples["vllm:estimated_flops_per_gpu_total"].value > 0


def test_the_line_comes_after_the_work_and_then_no_more(tiny, caplog):
    with serve(tiny("dense"), disable_log_stats=False, log_stats_interval=0.1) as http:
        http.answer(**TWO_TOKENS)
        wait_for(
            lambda: "Running: 0 reqs, Waiting: 0 reqs, CPU KV cache usage: 0.0%" in caplog.text
        )
        caplog.clear()
        time.sleep(0.3)
        assert not caplog.text
