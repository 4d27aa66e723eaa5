"""The scripts that reach into the engine, on a tiny model. No speed is asserted."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import MOE, build, byte_level_tokenizer

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    sizes = {"hidden_size": 128, "intermediate_size": 64, "max_position_embeddings": 8192}
    build("granitemoe", **MOE, **sizes).bfloat16().save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return folder


def printed(script, *arguments):
    command = [sys.executable, BENCHMARKS / script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def table(text):
    """Each row's other cells, by its first."""
    rows = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("| ")][1:]
    return {name.strip(): [cell.strip() for cell in cells] for name, *cells in rows}


def test_a_comparison_is_saved_and_drawn(model, tmp_path):
    saved, chart = tmp_path / "results.json", tmp_path / "speed.svg"
    flags = "--formats=int8", "--peers=transformers", "--columns=prefill", "--repeats=1"
    rows = table(printed("run.py", "--model", model, "--save", saved, "--quality", *flags))
    assert list(rows) == ["ceiling, int8", "**verikern, int8**", "transformers, bf16"]
    ours, theirs = json.loads(saved.read_text())["rows"]
    assert (ours["engine"], theirs["engine"]) == ("verikern", "transformers") and ours["kl"] > 0
    printed("chart.py", saved, "--output", chart)
    assert "<!-- int8 -->" in chart.read_text()


def test_plain_weights_are_rounded(model):
    names = "fp8", "plain-fp8", "plain-mxfp4", "calibrated"
    rows = table(printed("weight_quality.py", *names, "--model", model, "--windows=1"))
    ours, plain, coarse, calibrated = (float(rows[name][0]) for name in names)
    assert 0 < ours < coarse and 0 < plain < coarse and 0 < calibrated < coarse


def test_a_plain_cache_is_rounded(model):
    rows = table(printed("kv_quality.py", "fp8_e5m2", "--model", model, "--windows=1"))
    assert min(map(float, rows["fp8_e5m2"])) > 0


@pytest.mark.parametrize(
    ("command", "rows"),
    [
        ("constrained.py --steps=8 --repeats=1", {"1", "16"}),
        ("long_context.py int8 --contexts 300 600", {"auto", "int8"}),
        ("streams.py --prompt-tokens=2000", {"full", "paced", "ratio"}),
        ("busy.py --turns=1 --neighbours=1", {"1"}),
        ("scale.py --prompt-tokens=2000", {"200", "2,000", "2,030"}),
    ],
)
def test_a_table_has_its_rows(model, command, rows):
    assert table(printed(*command.split(), "--model", model)).keys() >= rows


def test_a_recurrent_layer_holds_no_more_after_a_long_prompt(tmp_path):
    rows = table(printed("families.py", "--models", "--folder", tmp_path))
    assert list(rows) == ["delta rule", "Mamba-2"]
    for cells in rows.values():
        short, long = (float(re.fullmatch(r".* ms, (.*) MiB", cell)[1]) for cell in cells)
        assert short == long > 0


def test_a_step_is_split_into_native_calls_and_the_rest(model):
    calls = re.search(r"in (\d+) native calls", printed("overhead.py", "--model", model))
    assert int(calls[1]) > 0
