"""Greedy decoding at batch 1, here and in transformers, on random weights of granite's shapes.

A rate leaves the prompt out: it comes from the time of a long answer less that of a one-token one.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import verikern as vk

TARGET = 5
PROMPT, STEPS, REPEATS = 128, 64, 3
#: granite-3.1-1b-a400m-instruct
GRANITE = {
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
_SMALL = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 1}


def run(device: str, small: bool) -> dict[str, Any]:
    config = AutoConfig.for_model("granitemoe", **GRANITE | (_SMALL if small else {}))
    torch.manual_seed(0)
    prompt = torch.randint(3, config.vocab_size, (1, PROMPT), device=device)
    request = {"prompt_token_ids": prompt[0].tolist()}
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        # Without the prefix cache, both answers pay for the whole prompt.
        llm = vk.LLM(folder, device=device, max_model_len=4096, enable_prefix_caching=False)

        def ours(count: int) -> list[int]:
            params = vk.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
            return llm.generate([request], params, use_tqdm=False)[0].outputs[0].token_ids

        def theirs(count: int) -> list[int]:
            lengths = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
            return model.generate(prompt, do_sample=False, **lengths)[0, PROMPT:].tolist()

        rates = {"verikern": _rate(ours), "transformers": _rate(theirs)}
    return {
        "tokens_per_second": rates,
        "ratio": rates["verikern"] / rates["transformers"],
        "target": None if device == "cpu" else TARGET,
        "their_experts": model.config._experts_implementation,
    }


def format(result: dict[str, Any]) -> str:
    rates, ratio, target = result["tokens_per_second"], result["ratio"], result["target"]
    verdict = f"  {'meets' if ratio >= target else 'misses'} {target}x" if target else ""
    return (
        f"Decoding {STEPS} tokens after {PROMPT}, at batch 1 in bf16\n"
        f"verikern      {rates['verikern']:>8.1f} tokens/s  {ratio:.1f}x{verdict}\n"
        f"transformers  {rates['transformers']:>8.1f} tokens/s"
        f"  with its default experts, {result['their_experts']}"
    )


def _rate(generate: Callable[[int], list[int]]) -> float:
    """`generate` waits for the device, as it returns a list."""

    def seconds(count: int) -> float:
        start = time.perf_counter()
        if (length := len(generate(count))) != count:
            raise RuntimeError(f"asked for {count} tokens, and got {length}")
        return time.perf_counter() - start

    seconds(4)  # compiles, and captures
    long, short = ([seconds(count) for _ in range(REPEATS)] for count in (1 + STEPS, 1))
    return STEPS / (statistics.median(long) - statistics.median(short))
