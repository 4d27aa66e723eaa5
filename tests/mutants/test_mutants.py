"""The tool that measures the suite makes the changes that it says, and tells their fates apart."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from changes import candidates, changes_in

HERE = Path(__file__).parent


def changed(tmp_path, name, line):
    (file := tmp_path / name).write_text(line)
    return {(change.kind, change.applied().strip()) for change in changes_in(file, [1])}


def test_each_kind_of_change_in_cpp(tmp_path):
    assert changed(tmp_path, "a.h", "  x[i] = f<T>(a < b) * 0.5f;  // 1 + 2") == {
        ("index", "x[i + 1] = f<T>(a < b) * 0.5f;  // 1 + 2"),
        ("bound", "x[i] = f<T>(a <= b) * 0.5f;  // 1 + 2"),
        ("operator", "x[i] = f<T>(a < b) + 0.5f;  // 1 + 2"),
        ("constant", "x[i] = f<T>(a < b) * (0.5f * 2);  // 1 + 2"),
        ("dropped", "{}  // 1 + 2"),
    }


def test_each_kind_of_change_in_triton(tmp_path):
    assert changed(tmp_path, "a.py", "    tl.store(p, tl.maximum(x, 0), i < n)") == {
        ("index", "tl.store(p + 1, tl.maximum(x, 0), i < n)"),
        ("bound", "tl.store(p, tl.maximum(x, 0), i <= n)"),
        ("operator", "tl.store(p, tl.minimum(x, 0), i < n)"),
        ("constant", "tl.store(p, tl.maximum(x, 1), i < n)"),
        ("dropped", "pass"),
    }


def test_a_seed_picks_the_same_mutants_and_no_two_share_one(tmp_path):
    (file := tmp_path / "a.h").write_text("  y = x[i] + 1;\n" * 50)
    changes = list(changes_in(file, range(1, 51)))
    first, again, other = ([candidates(changes, s, 10, i)[0] for i in range(10)] for s in (1, 1, 2))
    assert first == again != other and len(set(first)) == 10


@pytest.mark.slow
def test_a_run_is_resumed_and_leaves_the_tree_alone(tmp_path):
    def run(*flags):
        command = sys.executable, HERE / "run.py", f"--folder={tmp_path}", *flags
        return subprocess.check_output(command, text=True)

    def tree():
        return {
            file: file.read_bytes()
            for file in (HERE.parents[1] / "accelerated").rglob("*.[hp]*")
            if file.suffix in (".h", ".py")
        }

    before, first = tree(), run("--shard=50/100")
    (file,) = tmp_path.iterdir()
    (result,) = map(json.loads, file.read_text().splitlines())
    assert result["change"] in first and tree() == before
    assert first.endswith(run("--shard=50/100")) and len(file.read_text().splitlines()) == 1
