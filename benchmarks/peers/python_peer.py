"""Times vLLM or transformers for python_engines.py, inside that peer's own environment.

Prompts are random tokens, and output is sampled, as in `verikern bench`. A decode rate leaves out
the time of a run that stops at the first token.
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

Generate = Callable[[list[list[int]], int], object]


def load_vllm(folder: str) -> Generate:
    vllm = import_module("vllm")
    llm = vllm.LLM(folder, dtype="bfloat16", max_model_len=1024, enable_prefix_caching=False)

    def generate(prompts: list[list[int]], tokens: int) -> object:
        params = vllm.SamplingParams(max_tokens=tokens, ignore_eos=True)
        return llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)

    return generate


def load_transformers(folder: str) -> Generate:
    torch, transformers = import_module("torch"), import_module("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    def generate(prompts: list[list[int]], tokens: int) -> object:
        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, **lengths
        )

    return generate


def main() -> None:
    name, folder, workloads, repeats = sys.argv[1:]
    generate = {"vllm": load_vllm, "transformers": load_transformers}[name](folder)
    vocabulary = range(json.loads(Path(folder, "config.json").read_bytes())["vocab_size"])
    rng = random.Random(0)

    def seconds(seqs: int, prompt: int, tokens: int) -> float:
        prompts = [rng.choices(vocabulary, k=prompt) for _ in range(seqs)]
        start = time.perf_counter()
        generate(prompts, tokens)
        return time.perf_counter() - start

    def rate(seqs: int, prompt: int, steps: int) -> float:
        prefill = seconds(seqs, prompt, 1)
        return (
            seqs * steps / (seconds(seqs, prompt, steps + 1) - prefill)
            if steps
            else prompt / prefill
        )

    rates = {}
    for workload in json.loads(workloads):
        label = workload.pop("name")
        seconds(workload["seqs"], workload["prompt"], 3)  # compiles and warms this shape
        rates[label] = statistics.median(rate(**workload) for _ in range(int(repeats)))
    print("RATES", json.dumps(rates), flush=True)


if __name__ == "__main__":
    main()
