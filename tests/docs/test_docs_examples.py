"""Runs every page's examples, in a folder where each model that they name is a tiny one."""

import contextlib
import io
import logging
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pages import PAGES, examples_of
from served import serve_command
from tiny_models import MOE, build, byte_level_tokenizer

from verikern.cli.arguments import parser
from verikern.cli.main import main
from verikern.engine.planning.defaults import DEFAULT_MODEL
from verikern.ops.catalog import describe, why_backend_unavailable
from verikern.server.settings import Settings

EXAMPLES = [example for page in PAGES for example in examples_of(page)]
DEFAULT_URL = f"http://{Settings.host}:{Settings.port}"
MODEL = re.compile(
    r"""(?:--model |--baseline |^serve |(?:LLM|from_pretrained)\(\s*")([.\w][\w./-]*)"""
)
SLOW = re.compile("^(serve|image|bench|conform)\\b|diffusion|tensor.parallel.size")
TEXT = "It was a bright day, and the kernels agreed with their references. " * 12


def needs_what_is_not_here(example):
    """Other hardware, or a file of the reader's own."""
    tiers = re.findall(r"\b(?:amx|avx2|avx512)\b", example.text)
    return (
        any(why_backend_unavailable(tier, describe()) for tier in tiers)
        or (
            re.search(r"\b(cuda|triton)\b(?!-graph)", example.text)
            and not torch.cuda.is_available()
        )
        or "FILE" in example.text.split()
    )


def sessions():
    """A command stands alone. A page's Python blocks run in order, and so do a server's clients."""
    for page in PAGES:
        own = [example for example in EXAMPLES if example.page == page and example.runs]
        serves = any(example.text.split()[0] == "serve" for example in own)
        together = [example for example in own if serves or example.kind != "verikern"]
        for session in filter(None, [together, *([e] for e in own if e not in together)]):
            slow = any(SLOW.search(example.text) for example in session)
            yield pytest.param(session, id=str(session[0]), marks=[pytest.mark.slow] * slow)


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    sizes = {"vocab_size": 4096, "max_position_embeddings": 4096}
    widths = {"hidden_size": 128, "intermediate_size": 256}
    build("granitemoe", **MOE, **sizes, **widths).bfloat16().save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


class Reader:
    """Types the examples into the current folder."""

    def __init__(self, stack, monkeypatch):
        self._stack, self._monkeypatch = stack, monkeypatch
        self._names, self._url = {"__name__": "__main__", "__file__": "example.py"}, None

    def run(self, example):
        text = example.text
        if example.kind == "curl" or f":{Settings.port}" in text:
            assert self._url and DEFAULT_URL in text, "a client needs its page to start a server"
            text = text.replace(DEFAULT_URL, self._url)
        if example.kind == "python":
            exec(compile("\n" * (example.line - 1) + text, example.page, "exec"), self._names)
        else:
            getattr(self, f"_{example.kind}")(shlex.split(text))

    def _verikern(self, words):
        if words[0] == "serve":
            local = "--host=127.0.0.1", "--port=0"
            server = serve_command(Path("server.log"), *words[1:], *local)
            self._url = str(self._stack.enter_context(server).base_url)
            return
        if words[0] == "conform" and "--case" not in words:
            words.append("--shard=1/400")
        self._monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
        assert main(words) == 0

    def _curl(self, words):
        if shutil.which("curl"):
            assert subprocess.check_output(["curl", "--fail", "--noproxy", "*", *words])


@pytest.mark.parametrize("session", list(sessions()))
def test_the_examples_run(session, language_model, tmp_path, monkeypatch, request):
    session = [example for example in session if not needs_what_is_not_here(example)]
    if not session:
        pytest.skip("it needs other hardware, or a file of the reader's")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", Settings.host)
    request.addfinalizer(lambda: logging.getLogger("verikern").setLevel(logging.NOTSET))
    texts = [example.text for example in session]
    for name in {DEFAULT_MODEL, *(name for text in texts for name in MODEL.findall(text))}:
        if "flux" in name.lower():
            pytest.importorskip("tiny_pipelines").save("flux", tmp_path / name)
        else:
            shutil.copytree(language_model, tmp_path / name, dirs_exist_ok=True)
    for name in re.findall(r"\w+\.txt", " ".join(texts)):
        (tmp_path / name).write_text(TEXT)
    with contextlib.ExitStack() as stack:
        reader = Reader(stack, monkeypatch)
        for example in session:
            reader.run(example)


def test_even_those_that_do_not_run_parse():
    assert {example.kind for example in EXAMPLES} == {"python", "verikern", "curl"}
    for example in EXAMPLES:
        if example.kind == "python":
            compile(example.text, str(example), "exec")
        elif example.kind == "verikern" and "--help" not in example.text:
            parser().parse_args(shlex.split(example.text))
