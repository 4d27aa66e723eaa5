"""A real server on a free port of 127.0.0.1, in this process or in its own."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import httpx
from prometheus_client.parser import text_string_to_metric_families

from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options
from verikern.server import serving
from verikern.server.settings import Settings

PATIENCE = 60
STARTING = 5 * PATIENCE  # several processes may be importing torch on a busy machine
COMMAND = sys.executable, "-c", "import sys, verikern.cli.main as m; sys.exit(m.main())", "serve"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
MODEL = "tiny/model"
HELLO = [{"role": "user", "content": "hello"}]
PARIS, ODD_CITY = ("weather", {"city": "Paris"}), ("weather", {"city": 'Ré "1"', "days": 2})
#: With ignore_eos, this fills most of a tiny model's length.
LONG = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}


class Client(httpx.Client):
    def __init__(self, url):
        limits = httpx.Limits(max_connections=None)
        super().__init__(
            base_url=url, timeout=PATIENCE, trust_env=False, verify=False, limits=limits
        )
        self.address = self.base_url.host, self.base_url.port

    def answer(self, route=COMPLETIONS, **body):
        response = self.post(route, json=body)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def events(self, route=COMPLETIONS, **body):
        response = self.post(route, json=body | {"stream": True})
        assert response.headers["content-type"] == "text/event-stream", response.text
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [strict_json(event.removeprefix("data: ")) for event in events]

    def named_events(self, route, **body):
        """Of Responses or Messages."""
        response = self.post(route, json=body | {"stream": True})
        assert response.headers["content-type"] == "text/event-stream", response.text
        *events, rest = response.text.split("\n\n")
        pairs = [re.fullmatch("event: (.*)\ndata: (.*)", event).groups() for event in events]
        assert not rest and all(strict_json(data)["type"] == name for name, data in pairs)
        return [strict_json(data) for _, data in pairs]

    def begin(self, body, length=None):
        """Sends a request and returns its socket, for the caller to close."""
        content = json.dumps(body).encode()
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nContent-Length: {length or len(content)}"
        connection = socket.create_connection(self.address, PATIENCE)
        connection.sendall(f"{head}\r\n\r\n".encode() + content)
        return connection

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        (value,) = (
            sample.value
            for sample in self.samples()
            if sample.name.removeprefix("verikern_") == name
            and labels.items() <= sample.labels.items()
        )
        return value

    def wait_until_holding(self, count):
        names = "num_requests_running", "num_requests_waiting"
        wait_for(lambda: sum(map(self.metric, names)) == count)

    def wait_until_idle(self):
        self.wait_until_holding(0)
        wait_for(lambda: self.metric("kv_cache_usage_perc") == 0)

    def refuses_connections(self):
        with socket.socket() as probe:
            return probe.connect_ex(self.address) != 0


def for_responses(tool):
    return {"type": "function", **tool["function"]}


def for_messages(tool):
    function = dict(tool["function"])
    return {"input_schema": function.pop("parameters", {"type": "object"}), **function}


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def error_of(response, status):
    assert response.status_code == status, response.text
    error = strict_json(response.text)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def serve(folder, **flags):
    """Yields a client. Its `server` is the server, and `gate` holds steps while it is cleared."""
    own = {field.name: flags.pop(field.name) for field in fields(Settings) if field.name in flags}
    settings = Settings(served_model_name=MODEL, port=0, **own)
    engine, gate = Model(folder, Options(**flags)).load(), threading.Event()
    forward = engine.runner.forward
    engine.runner.forward = lambda batch: (gate.wait(PATIENCE), forward(batch))
    gate.set()
    with serving.bind(settings) as listener, ThreadPoolExecutor(1) as pool:
        server = serving.Server(engine, settings, listener)
        running = pool.submit(server.run)
        try:
            with Client(server.url) as client:
                client.server, client.engine, client.gate = server, engine, gate
                yield client
        finally:
            gate.set()
            server.stop()
            server.stop()
            running.result(PATIENCE)


@contextlib.contextmanager
def serve_command(log, *arguments, **popen):
    """Runs `verikern serve`, with its stderr in the file `log`. The client has its `process`."""
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [*COMMAND, "--port=0", *map(str, arguments)], stderr=errors, **popen
        ) as process,
    ):
        try:
            wait_for(lambda: process.poll() is not None or "Serving" in log.read_text(), STARTING)
            url = re.search(r"http://127\.0\.0\.1:\d+", log.read_text())
            assert url, log.read_text()
            with Client(url[0]) as client:
                client.process = process
                yield client
        finally:
            process.send_signal(signal.SIGKILL)
