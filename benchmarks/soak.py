"""10,000 mixed requests to a server on loopback, one in five of them abusive.

It fails if any gets a 5xx, or if the server's resident size has not levelled off: the peak of the
last quarter must be within 5% of the peak of the second. The model is a small random one with a
real tokenizer, so that the server's own work is what counts. It needs the `dev` extra.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import httpx
import psutil
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from server import running_server

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEYS = [f"key-{index}" for index in range(4)]
#: A body goes to the route of the first of these fields that it has.
ROUTES = {
    "system": "messages",
    "input": "responses",
    "messages": "chat/completions",
    "prompt": "completions",
}
LEVEL = 1.05
PATIENCE = 300
LEAVES_AFTER = 0.05

Body = dict[str, Any]


def words(rng: random.Random, count: int) -> str:
    return " ".join(str(rng.getrandbits(8)) for _ in range(count))


def chat(rng: random.Random, text: str = "", **fields: Any) -> Body:
    content = text or words(rng, rng.randint(1, 40))
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 8} | fields


def schema(rng: random.Random, keys: int) -> Body:
    """Never the same twice, so that each is compiled."""
    properties = {str(rng.getrandbits(64)): {"type": "string"} for _ in range(keys)}
    inner = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "json_schema", "json_schema": {"schema": inner}}


ORDINARY: list[Callable[[random.Random], Body]] = [
    chat,
    lambda rng: chat(rng, stream=True, user=str(rng.getrandbits(16))),
    lambda rng: chat(rng, logprobs=True, top_logprobs=5, n=2),
    lambda rng: chat(rng, response_format=schema(rng, 3)),
    lambda rng: chat(rng, system="Be brief.", stream=True),
    lambda rng: {"input": words(rng, 20), "max_output_tokens": 8, "stream": True},
    lambda rng: {"prompt": words(rng, 20), "max_tokens": 1},
    lambda rng: {"prompt": words(rng, 5), "max_tokens": 0, "echo": True, "logprobs": 1},
]
#: Each with whether its client leaves without the answer.
ABUSIVE: list[tuple[Callable[[random.Random], Body], bool]] = [
    (lambda rng: {"prompt": "z " * 500_000}, False),
    (lambda rng: chat(rng, "<|im_end|>" * 50_000), True),
    (lambda rng: chat(rng, n=128, logprobs=True, top_logprobs=20, max_tokens=8000), False),
    (lambda rng: {"prompt": ["a", "b"], "n": 128, "max_tokens": 4000, "ignore_eos": True}, True),
    (lambda rng: {"prompt": [rng.getrandbits(8)] * 8000, "stream": True}, True),
    (lambda rng: chat(rng, stream=True, stop=[f"{i:0256}" for i in range(128)]), False),
    (lambda rng: chat(rng, metadata=[[]] * 200_000), False),
    (lambda rng: chat(rng, logit_bias={str(i): 1 for i in range(16384)}), False),
    (lambda rng: chat(rng, temperature=[0.5] * 100_000), False),
    (lambda rng: chat(rng, "\ud800"), False),
    (lambda rng: chat(rng, response_format=schema(rng, 2000)), False),
]


async def soak(url: str, server: psutil.Process, requests: int, clients: int) -> bool:
    numbers, statuses = iter(range(requests)), Counter[int | str]()
    resident: list[int] = []
    waits: list[float] = []

    async def client(http: httpx.AsyncClient) -> None:
        for number in numbers:
            rng, abusive = random.Random(number), number % 5 == 0
            make, leaves = rng.choice(ABUSIVE) if abusive else (rng.choice(ORDINARY), False)
            body = make(rng)
            route = next(route for field, route in ROUTES.items() if field in body)
            headers = {"Authorization": f"Bearer {KEYS[0] if abusive else rng.choice(KEYS[1:])}"}
            content, start = json.dumps(body), time.perf_counter()
            try:
                async with asyncio.timeout(LEAVES_AFTER if leaves else PATIENCE):
                    response = await http.post(f"/v1/{route}", content=content, headers=headers)
                failed_midway = '"server_error"' in response.text or '"api_error"' in response.text
                statuses[500 if failed_midway else response.status_code] += 1
            except TimeoutError:
                statuses["left" if leaves else "timed out"] += 1
            if not abusive:
                waits.append(time.perf_counter() - start)
            resident.append(server.memory_info().rss)

    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        await asyncio.gather(*(client(http) for _ in range(clients)))
    quarter = requests // 4
    peaks = [max(resident[index * quarter :][:quarter]) for index in range(4)]
    cuts = statistics.quantiles(waits, n=100)
    print(f"answers: {dict(statuses)}")
    print(f"ordinary requests: median {cuts[49]:.2f} s, 99th percentile {cuts[98]:.2f} s")
    print(f"peak resident size by quarter: {', '.join(f'{p / 2**20:,.0f}' for p in peaks)} MiB")
    return set(statuses) <= {200, 400, 429, "left"} and peaks[3] <= LEVEL * peaks[1]


def save_model(folder: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        num_hidden_layers=1,
        max_position_embeddings=8192,
        **sizes,
    )
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=16)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        # The cache takes memory as it fills, so it is small enough to fill early.
        flags = [f"--kv-cache-memory-bytes={4 << 20}", *(f"--api-key={key}" for key in KEYS)]
        with running_server(folder, "--disable-log-stats", *flags) as (url, server):
            if not asyncio.run(soak(url, server, args.requests, args.clients)):
                sys.exit("the soak failed")


if __name__ == "__main__":
    main()
