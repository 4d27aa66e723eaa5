"""A tool-using conversation of five turns over HTTP, with verikern's server and with llama.cpp's.

Both run the same GGUF file with their defaults. In each turn the model first gets the user's
message, and then a tool's result. The history is a script, so that both servers get the same
requests whatever they answer, and the servers take turns request by request.
"""

import argparse
import json
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
from common import model_parser, table_head, table_row
from peers.install import DEFAULT_DIR, install, local_folder
from peers.llama import gguf

from server import running_server
from verikern.bench.quality import TEXT

TARGET, MOST_TOKENS, SYSTEM_WORDS = 2.5, 96, 2400
ROLE = (
    "You help the customers of a bookshop, and use its tools for every fact about stock and "
    "orders. Keep answers short. The book of the month begins as follows.\n\n"
)
ARGUMENTS = {
    "search_catalog": ("Finds books by title or author", "query"),
    "check_stock": ("The copies of a book in each branch", "isbn"),
    "place_order": ("Orders a book for collection", "isbn", "branch"),
    "order_status": ("Where an order is", "order_id"),
    "send_email": ("Sends an email", "address", "subject", "body"),
}
ISBN, ORDER = "978-0-00-000001-9", "A-20417"
#: The user's message, the call with its arguments, its result, and the answer.
TURNS = (
    (
        "Do you have anything by Mark Twain?",
        ("search_catalog", "Mark Twain"),
        [
            {"title": "The Adventures of Tom Sawyer", "isbn": ISBN, "price": 8.99},
            {"title": "Life on the Mississippi", "isbn": "978-0-00-000002-6", "price": 11.5},
        ],
        "We have The Adventures of Tom Sawyer at 8.99, and Life on the Mississippi at 11.50.",
    ),
    (
        "Is Tom Sawyer in stock?",
        ("check_stock", ISBN),
        {"Harbour Street": 0, "Market Square": 3, "Station Road": 1},
        "Market Square has three copies, and Station Road has one.",
    ),
    (
        "Please order one to Market Square.",
        ("place_order", ISBN, "Market Square"),
        {"order_id": ORDER, "total": 8.99, "held_for_days": 7},
        f"Your order is {ORDER}. It will be held at Market Square for seven days.",
    ),
    (
        "When can I collect it?",
        ("order_status", ORDER),
        {"order_id": ORDER, "status": "being packed", "ready": "tomorrow at 10:00"},
        "It is being packed, and will be ready tomorrow at 10:00.",
    ),
    (
        "Email the details to reader@example.com.",
        ("send_email", "reader@example.com", f"Order {ORDER}", "Ready tomorrow at 10:00."),
        {"sent": True, "address": "reader@example.com"},
        "I have sent the details to reader@example.com.",
    ),
)


def requests() -> Iterator[dict[str, Any]]:
    tools = [_tool(name, *rest) for name, rest in ARGUMENTS.items()]
    book = " ".join(TEXT.read_text(encoding="utf-8").split()[:SYSTEM_WORDS])
    messages: list[dict[str, Any]] = [{"role": "system", "content": ROLE + book}]
    body = {"messages": messages, "tools": tools, "temperature": 0, "max_tokens": MOST_TOKENS}
    for number, (question, (name, *values), result, answer) in enumerate(TURNS):
        messages.append({"role": "user", "content": question})
        yield body
        arguments = json.dumps(dict(zip(ARGUMENTS[name][1:], values, strict=True)))
        function = {"name": name, "arguments": arguments}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
        yield body
        messages.append({"role": "assistant", "content": answer})


def _tool(name: str, about: str, *arguments: str) -> dict[str, Any]:
    properties = {argument: {"type": "string"} for argument in arguments}
    schema = {"type": "object", "properties": properties, "required": arguments}
    function = {"name": name, "description": about, "parameters": schema}
    return {"type": "function", "function": function}


@contextmanager
def llama_server(file: Path, peers_dir: Path, http: httpx.Client) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program, url = peers_dir / "llama.cpp/build/bin/llama-server", f"http://127.0.0.1:{port}"
    command = [program, "-m", file, "--port", str(port), "--log-disable"]
    with subprocess.Popen(command) as server:
        try:
            while not _is_ready(url, http):
                if server.poll() is not None:
                    raise SystemExit("llama-server did not start")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def _is_ready(url: str, http: httpx.Client) -> bool:
    try:
        return http.get(f"{url}/health").is_success
    except httpx.ConnectError:
        return False


def answered(url: str, body: dict[str, Any], http: httpx.Client) -> Counter[str]:
    start = time.perf_counter()
    reply = http.post(f"{url}/v1/chat/completions", json=body).raise_for_status().json()
    usage, message = reply["usage"], reply["choices"][0]["message"]
    return Counter(
        {
            "seconds": time.perf_counter() - start,
            "read": usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"],
            "written": usage["completion_tokens"],
            "calls": len(message.get("tool_calls") or ()),
        }
    )


def compare(args: argparse.Namespace) -> dict[str, list[Counter[str]]]:
    install(args.peers_dir, "llama.cpp")
    file = gguf(local_folder(args.model), args.peers_dir, args.type)
    with (
        httpx.Client(timeout=None, trust_env=False) as http,
        running_server(str(file), "--served-model-name=model") as (ours, _),
        llama_server(file, args.peers_dir, http) as theirs,
    ):
        urls = {"verikern": ours, "llama.cpp": theirs}
        replies: dict[str, list[Counter[str]]] = {name: [] for name in urls}
        for body in requests():
            for name, url in urls.items():
                replies[name].append(answered(url, body | {"model": "model"}, http))
    return replies


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--type", default="Q8_0", help="of the GGUF file")
    parser.add_argument("--peers-dir", type=Path, default=DEFAULT_DIR)
    replies = compare(parser.parse_args())
    titles = "first reply, s", "in all, s", "prompt tokens computed", "generated", "tool calls"
    print(table_head("", *titles))
    totals = {name: sum(own, Counter()) for name, own in replies.items()}
    for name, total in totals.items():
        times = f"{replies[name][0]['seconds']:.1f}", f"{total['seconds']:.1f}"
        print(table_row(name, *times, *(f"{total[key]:,}" for key in ("read", "written", "calls"))))
    ratio = totals["llama.cpp"]["seconds"] / totals["verikern"]["seconds"]
    print(f"\nverikern ends {ratio:.2f}x sooner. The target is {TARGET}x.")


if __name__ == "__main__":
    main()
