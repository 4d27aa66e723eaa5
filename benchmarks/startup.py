"""Times `verikern generate` from process start to its first token, and reads its peak memory.

The model's files must already be cached. Further arguments go to the command.
"""

import json
import os
import subprocess
import sys
import time

from common import COMMAND

from verikern.bench.quality import TEXT

GIB = 2**30


def generate(prompt: str, *flags: str) -> tuple[float, int, bytes]:
    """Seconds to the first byte of output, the peak resident bytes, and the output."""
    start = time.perf_counter()
    command = [COMMAND, "generate", prompt, *flags, *sys.argv[1:]]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert process.stdout
    output = process.stdout.read(1)
    seconds = time.perf_counter() - start
    output += process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`verikern generate` failed with status {status}")
    return seconds, usage.ru_maxrss * 1024, output


def main() -> None:
    plan = json.loads(subprocess.check_output([COMMAND, "explain", "--json", *sys.argv[1:]]))
    times = sorted(generate("What is a kernel?", "--max-tokens", "8")[0] for _ in range(3))
    print(
        f"first token: {times[1]:.1f} s after process start (from {times[0]:.1f} to {times[2]:.1f})"
    )
    _, peak, output = generate(
        TEXT.read_text(encoding="utf-8")[:5000], "--max-tokens", "32", "--json"
    )
    request, cache = json.loads(output), plan["kv_cache"]
    tokens = len(request["prompt_token_ids"]) + len(request["outputs"][0]["token_ids"])
    weights, in_use = (
        plan["memory"]["weights"],
        plan["memory"]["kv_cache"] * tokens / cache["tokens"],
    )
    print(
        f"peak memory with {tokens:,} tokens: {peak / GIB:.2f} GiB = weights {weights / GIB:.2f} "
        f"+ KV in use {in_use / GIB:.2f} + {(peak - weights - in_use) / GIB:.2f}"
    )


if __name__ == "__main__":
    main()
