import sys

import pytest

from verikern.cli.main import main


@pytest.mark.parametrize(("terminal", "shown"), [(True, "\\x1b\\x1b\n"), (False, "\x1b\x1b\n")])
def test_an_escape_reaches_a_pipe_but_not_a_terminal(tiny, capsys, monkeypatch, terminal, shown):
    monkeypatch.setattr("verikern.engine.text.detokenizer.Detokenizer.push", lambda *_: "\x1b")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    flags = "--max-tokens=2", "--ignore-eos"
    assert main(["generate", "a", "--model", str(tiny("dense")), *flags]) == 0
    assert capsys.readouterr().out == shown
