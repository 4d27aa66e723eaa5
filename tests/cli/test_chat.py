"""The chat: its commands, its context and its reasoning, piped and at a keyboard."""

import io
import logging
import os
import signal
import sys
from itertools import pairwise

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from scripted_models import FAMILIES, save_scripted, script

from verikern.cli import keyboard
from verikern.cli.main import main
from verikern.engine.loading.model import Model
from verikern.engine.runtime.engine import Engine

CTRL_C, CTRL_D = "\x03", "\x04"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_scripted("Hermes", path := tmp_path_factory.mktemp("thinker"))
    return path


@pytest.fixture
def requests(monkeypatch):
    made, request = [], Engine.request
    monkeypatch.setattr(Engine, "request", lambda *a: made.append(request(*a)) or made[-1])
    return made


@pytest.fixture
def run(folder, capsys, monkeypatch):
    """Runs a command on a model that always gives one reply."""
    load = Model.load

    def call(command, *flags, lines=(), answer="Seven", reasoning=None):
        def scripted(model):
            script(engine := load(model), FAMILIES["Hermes"].reply(answer, reasoning))
            return engine

        monkeypatch.setattr(Model, "load", scripted)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
        assert main([command, *flags, "--model", str(folder)]) == 0
        return capsys.readouterr()

    yield call
    logging.getLogger("verikern").setLevel(logging.NOTSET)


def turns(request):
    return [turn.split("<|im_end|>")[0] for turn in request.prompt.text.split("<|im_start|>")[1:-1]]


def test_reasoning_goes_to_stderr_and_not_into_the_next_prompt(run, requests):
    out, err = run("chat", lines=["a", "b"], reasoning="Three and four.")
    assert out == "Seven\nSeven\n" and err.count("Thinking: Three and four.\n\n") == 2
    assert turns(requests[1]) == ["user\na", "assistant\nSeven", "user\nb"]
    assert run("generate", "a", reasoning="Hm.").out == "Seven\n"
    assert '"reasoning": "Hm."' in run("generate", "a", "--json", reasoning="Hm.").out


def test_reasoning_is_dim_and_harmless_on_a_terminal(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    err = run("generate", "a", reasoning="\x1b[31m").err
    assert "\x1b[2m \\x1b[31m\x1b[22m" in err and "\x1b[31m" not in err


@pytest.mark.parametrize("command", [["chat"], ["generate", "a"]])
def test_reasoning_effort_reaches_the_template(run, requests, command):
    run(*command, "--reasoning-effort=none", lines=["a"])
    assert requests[0].prompt.text.endswith("<think>\n\n</think>\n\n")


def test_commands(run, requests):
    lines = (
        "/undo",
        "a",
        "b",
        "/undo",
        "/system Be brief.",
        "/system",
        "/hepl",
        "/?",
        "/tmp is full",
    )
    _, err = run("chat", lines=[*lines, "/bye", "c"])
    assert len(requests) == 3
    assert turns(requests[2]) == [
        "system\nBe brief.",
        "user\na",
        "assistant\nSeven",
        "user\n/tmp is full",
    ]
    for said in ("nothing to undo", "\nBe brief.\n", "did you mean /help?", "Alt-Enter"):
        assert said in err


def test_old_turns_are_dropped_when_the_context_fills(run, requests):
    lines = [f"question {n}" for n in range(20)]
    out, err = run("chat", "--max-model-len=400", "--system=Keep me.", lines=lines)
    assert out == "Seven\n" * 20
    drops = 0
    for n, (before, request) in enumerate(pairwise(requests), 1):
        system, *rest = turns(request)
        assert system == "system\nKeep me." and len(request.prompt.token_ids) <= 300
        assert rest[::2] == [f"user\n{line}" for line in lines[n - len(rest) // 2 : n + 1]]
        drops += len(turns(request)) <= len(turns(before))
        assert len(rest) > 1
    assert 2 <= drops == err.count("turns are dropped") <= 5


def test_ctrl_c_keeps_the_answer_so_far_and_the_prefix_cache(run, requests, monkeypatch):
    sample, handler = Engine._sample, signal.getsignal(signal.SIGINT)

    def interrupting(engine, ready):
        if len(requests) == 1 and len(requests[0].completions[0].row.output) == 3:
            signal.raise_signal(signal.SIGINT)
        return sample(engine, ready)

    monkeypatch.setattr(Engine, "_sample", interrupting)
    out, _ = run("chat", lines=["z" * 100, "b"], answer="123456789")
    assert out == "123\n123456789\n" and turns(requests[1])[1] == "assistant\n1234"
    assert requests[1].output().num_cached_tokens >= 96
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.fixture
def typed(tmp_path, monkeypatch):
    """The messages that some keys give."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(keyboard, "create_output", lambda **_: DummyOutput())

    def press(keys, keeps_history=True):
        with create_pipe_input() as pipe, create_app_session(input=pipe):
            pipe.send_text(keys + CTRL_D)
            return list(keyboard.messages({}, keeps_history=keeps_history))

    return press


@pytest.mark.parametrize(
    ("keys", "messages"),
    [
        ("bc\x01a\rd\n", ["abc", "d"]),
        (f"wrong{CTRL_C}{CTRL_C}right\r", ["right"]),
        ("a\x1b\rb\r", ["a\nb"]),
        ('"""\r a\r\rb\r"""\r', [" a\n\nb"]),
        ('"""a""" is a string\r', ['"""a""" is a string']),
        ("See: \x1b[200~a\r\n\tb\x1b[201~!\r", ["See: a\n\tb!"]),
    ],
)
def test_keys(typed, keys, messages):
    assert typed(keys) == messages


def test_the_history_is_private_and_can_be_kept_out_of(typed):
    typed("unkept\r", keeps_history=False)
    path = keyboard.history_file()
    assert not path.parent.exists()
    umask = os.umask(0)
    try:
        typed("one\x1b\rtwo\r secret\r")
    finally:
        os.umask(umask)
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    path.chmod(0o644)
    assert list(keyboard._history().load_history_strings()) == ["one\ntwo"]
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_history_that_cannot_be_written(typed, tmp_path, capsys):
    (tmp_path / "verikern").touch()
    assert typed("a\r") == ["a"]
    assert "will not be kept" in capsys.readouterr().err
