"""The server's throughput beside the offline engine's on the same requests, and its latencies.

Offline, the requests run in batches as large as the number of clients. Each client then streams
one request after another. Prefix caching is off, so that the server's memory has no cause to grow
once every client has had a turn. It needs the `dev` extra.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import httpx
import psutil
from common import COMMAND, model_parser

import verikern as vk

WARM_UP = {"prompt": [0], "max_tokens": 4}

Body = dict[str, Any]


class Answer(NamedTuple):
    tokens: list[int]
    #: When the request began, and when each token came.
    times: list[float]
    #: The server's resident bytes at its end.
    resident: int


def make_requests(args: argparse.Namespace, vocab_size: int) -> list[Body]:
    # Tokens are random and then sampled: greedy sequences would converge, and share their experts.
    rng = random.Random(0)
    return [
        {
            "prompt": rng.choices(range(vocab_size), k=args.prompt_tokens),
            "max_tokens": args.output_tokens,
            "ignore_eos": True,
            "seed": seed,
        }
        for seed in range(args.clients * args.rounds)
    ]


def offline(args: argparse.Namespace) -> tuple[list[Body], float, list[list[int]]]:
    """The requests, the seconds that they took, and their answers."""
    options = {"max_num_seqs": args.clients, "enable_prefix_caching": False}
    llm = vk.LLM(args.model, quantization=args.quantization, **options)
    requests = make_requests(args, len(llm.get_tokenizer()))

    def generate(bodies: list[Body]) -> list[list[int]]:
        prompts = [{"prompt_token_ids": body["prompt"]} for body in bodies]
        params = [vk.SamplingParams(**{k: b[k] for k in b.keys() - {"prompt"}}) for b in bodies]
        return [r.outputs[0].token_ids for r in llm.generate(prompts, params, use_tqdm=False)]

    generate([WARM_UP])
    start = time.perf_counter()
    answers = generate(requests)
    return requests, time.perf_counter() - start, answers


async def online(
    url: str, server: psutil.Process, requests: list[Body], clients: int
) -> tuple[float, list[Answer]]:
    """The seconds in all, and each request's answer."""
    turns, limits = asyncio.Semaphore(clients), httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(timeout=None, trust_env=False, limits=limits) as http:

        async def stream(body: Body) -> Answer:
            body = body | {"stream": True, "return_token_ids": True}
            async with turns:
                tokens, times = [], [time.perf_counter()]
                async with http.stream("POST", f"{url}/v1/completions", json=body) as response:
                    async for line in response.raise_for_status().aiter_lines():
                        if line.startswith("data: {"):
                            new = json.loads(line[5:])["choices"][0]["token_ids"]
                            tokens += new
                            times += [time.perf_counter()] * len(new)
            return Answer(tokens, times, server.memory_info().rss)

        await stream(WARM_UP)
        start = time.perf_counter()
        results = await asyncio.gather(*map(stream, requests))
        return time.perf_counter() - start, results


def served(args: argparse.Namespace, requests: list[Body]) -> tuple[float, list[Answer]]:
    flags = [f"--max-num-seqs={args.clients}", "--no-enable-prefix-caching"]
    flags += [f"--quantization={args.quantization}"] if args.quantization else []
    with running_server(args.model, *flags) as (url, process):
        return asyncio.run(online(url, process, requests, args.clients))


@contextmanager
def running_server(*arguments: str) -> Iterator[tuple[str, psutil.Process]]:
    """The address and process of `verikern serve`, on a free port of this machine."""
    command = [COMMAND, "serve", "--port=0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if url := re.fullmatch(r"Serving .* at (\S+)\n", line):
                    yield url[1], psutil.Process(server.pid)
                    return
            sys.exit("the server did not start")
        finally:
            server.terminate()
            print(server.communicate()[1], end="", file=sys.stderr)


def spread(seconds: list[float]) -> str:
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return f"median {cuts[49] * 1e3:,.0f} ms, 99th percentile {cuts[98] * 1e3:,.0f} ms"


def main() -> None:
    parser = model_parser(__doc__, quantization=True)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=2, help="requests for each client")
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--output-tokens", type=int, default=64)
    args = parser.parse_args()
    requests, offline_seconds, answers = offline(args)
    seconds, results = served(args, requests)
    rate = sum(len(r.tokens) for r in results) / seconds
    offline_rate = sum(map(len, answers)) / offline_seconds
    same = sum(r.tokens == answer for r, answer in zip(results, answers, strict=True))
    print(f"{args.model}, {args.quantization or 'unquantized'}, {args.clients} clients")
    print(f"{len(requests)} requests of {args.prompt_tokens} + {args.output_tokens} tokens")
    print(f"offline: {offline_rate:.1f} generated tokens/s")
    print(f"server: {rate:.1f} generated tokens/s, {rate / offline_rate:.1%} of offline")
    print(f"time to first token: {spread([r.times[1] - r.times[0] for r in results])}")
    gaps = [after - before for r in results for before, after in pairwise(r.times[1:])]
    print(f"time between tokens: {spread(gaps)}")
    ended = sorted(results, key=lambda r: r.times[-1])[args.clients - 1 :: args.clients]
    resident = ", ".join(f"{r.resident / 2**20:,.1f}" for r in ended)
    print(f"resident memory after each {args.clients} requests: {resident} MiB")
    print(f"answers equal to offline: {same} of {len(requests)}")


if __name__ == "__main__":
    main()
