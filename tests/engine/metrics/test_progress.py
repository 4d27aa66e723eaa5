"""The progress bar draws what tqdm would, and has no part in tqdm's lock."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tqdm import tqdm

from verikern.engine.metrics.progress import Progress


def count_to(total, **options):
    with Progress("Generating", total, "prompts", **options) as progress:
        for _ in range(total):
            progress.update()


def test_it_ends_with_the_whole_count_on_a_line(capsys):
    count_to(3, shown=True)
    out, err = capsys.readouterr()
    first, *_, last = err.split("\r")[1:]
    assert first.startswith("Generating:   0%") and " 0/3 " in first
    assert last.startswith("Generating: 100%") and " 3/3 " in last and " prompts" in last
    assert (out, last[-1]) == ("", "\n")


@pytest.mark.parametrize("options", [{"shown": False}, {}, {"shown": True, "delay": 3600}])
def test_it_is_silent_if_off_or_off_a_terminal_or_done_before_its_delay(capsys, options):
    count_to(3, **options)
    assert capsys.readouterr() == ("", "")


def test_it_keeps_to_the_streams_encoding(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    count_to(0, shown=True)
    count_to(2, shown=True)
    assert b"###|" in stream.buffer.getvalue()


def test_it_runs_while_another_thread_holds_tqdms_lock(capsys):
    """So it never takes that lock, and no Ctrl-C inside it can leave the lock held."""
    with ThreadPoolExecutor(1) as pool, tqdm.get_lock():
        pool.submit(count_to, 3, shown=True).result(timeout=60)
    assert "3/3" in capsys.readouterr().err
