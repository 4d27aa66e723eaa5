"""The forms that flags take, vLLM's among them."""

import pytest

import verikern as vk
from verikern.cli import shared
from verikern.cli.arguments import parser
from verikern.engine.planning.options import Options


@pytest.mark.parametrize(
    ("values", "origins"),
    [
        ([], []),
        (["[]"], []),
        (["*"], ["*"]),
        (['["http://a", "http://b"]'], ["http://a", "http://b"]),
        (["http://a, http://b", "http://[::1]:3"], ["http://a", "http://b", "http://[::1]:3"]),
    ],
)
def test_allowed_origins(values, origins):
    flags = [f"--allowed-origins={value}" for value in values]
    assert parser().parse_args(["serve", *flags]).allowed_origins == origins


@pytest.mark.parametrize("value", ["", "[http://a]", "[1]", "http://a,"])
def test_what_is_no_list_of_origins(value, capsys):
    with pytest.raises(SystemExit, match="2"):
        parser().parse_args(["serve", f"--allowed-origins={value}"])
    assert "not a list of origins" in capsys.readouterr().err


def test_a_command_line_for_vllm():
    line = """serve --swap-space 4 --enable-auto-tool-choice some/model --tool-call-parser hermes
        -tp 2 -pp 1 -q fp8 --max_model_len=4k --gpu_memory_utilization 0.8 --enforce-eager --seed 7
        --revision a_b --tokenizer=c_d --no-enable-lora --kv-cache-memory 1G -O3"""
    args = parser().parse_args(line.split())
    assert shared.model_name(args) == "some/model"
    assert shared.options(args) == Options(
        tensor_parallel_size=2,
        quantization="fp8",
        max_model_len=4000,
        gpu_memory_utilization=0.8,
        enforce_eager=True,
        seed=7,
        revision="a_b",
        tokenizer="c_d",
        kv_cache_memory_bytes=2**30,
        disable_log_stats=False,
    )
    ignored = "--swap-space --enable-auto-tool-choice --tool-call-parser --optimization-level"
    assert [notice.split()[0] for notice in vk.notices()] == ignored.split()


@pytest.mark.parametrize(
    ("text", "length"),
    [("77", 77), ("4K", 4096), ("32.3k", 32_300), ("1m", 10**6), ("auto", None), ("-1", None)],
)
def test_lengths(text, length):
    args = parser().parse_args(["serve", "--max-model-len", text])
    assert shared.options(args).max_model_len == length


def test_text_that_looks_like_a_flag_stays_as_it_is():
    args = parser().parse_args(["generate", "--system", "--a_b=c d", "--", "--max_tokens"])
    assert (args.system, args.prompt) == ("--a_b=c d", "--max_tokens")


@pytest.mark.parametrize(
    ("flag", "hint"),
    [("--max-model-length=1", "did you mean --max-model-len?"), ("--nnodes", "--help lists")],
)
def test_an_unknown_flag(flag, hint, capsys):
    with pytest.raises(SystemExit, match="2"):
        parser().parse_args(["serve", flag])
    assert f"there is no flag {flag.partition('=')[0]}; {hint}" in capsys.readouterr().err
