"""Each command on a tiny model: results on stdout, the rest on stderr, and never a traceback."""

import codecs
import io
import json
import logging
import math
import re
import signal
import subprocess
import sys
from dataclasses import fields, replace
from inspect import signature

import pytest
from tiny_models import TIERS, copy, edit_tensors, generate

import verikern as vk
from verikern.cli.arguments import parser
from verikern.cli.main import main
from verikern.engine.loading import model
from verikern.engine.planning import report
from verikern.engine.planning.options import Options
from verikern.engine.runtime.engine import Engine
from verikern.ops.catalog import kernels

COMMAND = [sys.executable, "-c", "import sys, verikern.cli.main as m; sys.exit(m.main())"]
SHORT = "--max-tokens", 8, "--ignore-eos"
GREEDY = vk.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny):
    return vk.LLM(tiny("dense"))


@pytest.fixture
def run(tiny, capsys, monkeypatch):
    """Runs a command in this process, and returns its stdout and stderr."""
    default = tiny("dense")

    def call(command, *arguments, stdin=b"", code=0, folder=default):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        flags = [] if command == "info" else ["--model", folder]
        assert main([command, *map(str, (*arguments, *flags))]) == code
        return capsys.readouterr()

    yield call
    logging.getLogger("verikern").setLevel(logging.NOTSET)


@pytest.fixture
def asked(monkeypatch):
    """The text of each prompt that reaches the engine."""
    texts, request = [], Engine.request
    monkeypatch.setattr(Engine, "request", lambda e, p, s: texts.append(p.text) or request(e, p, s))
    return texts


def answer(llm, *turns):
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": turn} for i, turn in enumerate(turns)]
    return llm.chat(messages, GREEDY, use_tqdm=False)[0].outputs[0].text


def test_generate_prints_the_answer_then_the_rates(run, llm):
    out, err = run("generate", "hi", *SHORT)
    assert out == answer(llm, "hi") + "\n"
    assert "CPU KV cache size" in err
    assert re.search(r"prompt: \d+ tokens, [\d.]+ tokens/s; output: 8 tokens, [\d.]+ tokens/s", err)


def test_generate_json_with_sampling_and_model_flags(run, tiny):
    params = {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "seed": 3, "presence_penalty": 1.0}
    options = {"kv_cache_dtype": "turboquant_3bit_nc", "dtype": "float16", "backend": TIERS[0]}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (params | options).items()]
    out, _ = run(
        "generate", "hi", "--raw", "--json", *SHORT, *flags, "--kv-cache-dtype-skip-layers"
    )
    same = vk.LLM(tiny("dense"), kv_cache_dtype_skip_layers=[], **options)
    (expected,) = generate(same, ["hi"], max_tokens=8, ignore_eos=True, **params)
    result = json.loads(out)
    assert result["prompt_token_ids"] == expected.prompt_token_ids
    assert result["outputs"] == [vars(expected.outputs[0])]


def test_the_template_is_used_where_there_is_one(run, tiny, tmp_path, asked):
    plain = copy(tiny("dense"), tmp_path, without=["chat_template*"])
    run("generate", "hi", "--system", "be brief", *SHORT)
    run("generate", "hi", *SHORT, folder=plain)
    assert asked == ["<s>[system]be brief\n[user]hi\n[assistant]", "hi"]
    assert "no chat template" in run("chat", folder=plain, code=1).err


def test_a_prompt_from_a_file_with_a_bom_and_crlf(run, asked):
    run("generate", "-", "--raw", *SHORT, stdin=codecs.BOM_UTF8 + "é\r\nb".encode())
    assert asked == ["é\nb"]


def test_an_output_that_cannot_encode_the_answer(run, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
    run("generate", "hi", "--temperature=2", "--seed=0", "--max-tokens=40", "--ignore-eos")
    assert b"?" in stdout.buffer.getvalue()


def test_chat_remembers_until_cleared_and_survives_a_long_line(run, llm, asked):
    lines = ["one", "", "z" * 600, "two", "/clear", "three", "/exit", "four"]
    out, err = run("chat", *SHORT, stdin=codecs.BOM_UTF8 + "\r\n".join(lines).encode())
    assert asked[0] == "<s>[user]one\n[assistant]"
    first = answer(llm, "one")
    assert asked[1] == f"<s>[user]one\n[assistant]{first}\n[user]two\n[assistant]"
    assert out == f"{first}\n{answer(llm, 'one', first, 'two')}\n{answer(llm, 'three')}\n"
    assert "too long" in err


def test_ctrl_c_in_chat_stops_only_that_answer(run, llm, monkeypatch):
    sample = Engine._sample

    def interrupt_once(*arguments):
        monkeypatch.setattr(Engine, "_sample", sample)
        raise KeyboardInterrupt

    monkeypatch.setattr(Engine, "_sample", interrupt_once)
    out, _ = run("chat", *SHORT, stdin=b"one\ntwo\n")
    assert out == f"\n{answer(llm, 'two')}\n"


def test_explain_needs_only_the_config(run, tiny, tmp_path):
    folder = copy(tiny("moe"), tmp_path, without=["model.*", "tokenizer*"])
    flags = f"--backend={TIERS[0]}", "--op-backends", "experts=reference"
    data = json.loads(run("explain", "--json", *flags, folder=folder).out)
    ops = {op["op"]: op for op in data["ops"]}
    assert set(ops) == {
        "linear",
        "experts",
        "route",
        "rms_norm",
        "rope",
        "kv_write",
        "attention",
        "sample",
    }
    assert (ops["linear"]["kernel"], ops["experts"]["kernel"]) == (TIERS[0], "reference")
    assert ops["linear"]["losers"]["reference"] == [f"not preferred: {TIERS[0]} ranks higher"]
    assert not data["batch_invariant"]
    stored = (tiny("moe") / "model.safetensors").read_bytes()
    assert data["memory"]["weights"] == len(stored) - 8 - int.from_bytes(stored[:8], "little")
    text = run("explain", *flags, "--kv-cache-memory-bytes", 2**50, folder=folder).out
    assert f"linear: {TIERS[0]} ({ops['linear']['evidence']}, batch-invariant)" in text
    assert "it does not fit" in text


def test_the_llm_explains_itself_as_the_command_does(run, llm):
    kernels, _, _ = run("explain").out.partition("Memory:")
    assert "attention:" in kernels and llm.explain().startswith(kernels)


def test_explain_leads_with_the_winners_and_keeps_absent_hardware_for_verbose(run, llm):
    brief, verbose = (run("explain", "--backend=reference", *more).out for more in ([], ["-v"]))
    _, winners, memory, passed_over = brief.split("\n\n")
    assert all(re.match(r"\w+: reference \(", line) for line in winners.splitlines())
    assert memory.startswith("Memory:")
    assert re.search(f"{TIERS[0]}, for linear, .*: backend 'reference' was asked for", passed_over)
    assert not re.search("cublas|triton|lacks it", brief)
    assert "not cublas: unavailable: it runs on cuda" in verbose
    assert "cublas" in llm.explain(verbose=True)


def test_explain_says_why_hardware_that_is_here_is_not_used(run, monkeypatch):
    needed = next(kernel for kernel in kernels() if kernel.name == "amx").features
    denied = replace(report.describe(), features=frozenset(), blocked=dict.fromkeys(needed, "no"))
    absent = replace(denied, blocked={})
    for device, shown in ((denied, True), (absent, False)):
        monkeypatch.setattr(report, "describe", lambda _, device=device: device)
        assert ("amx, for linear" in run("explain", "--backend=reference").out) == shown


@pytest.mark.parametrize("command", ["chat", "explain"])
def test_the_model_is_named_as_for_serve(tiny, capsys, monkeypatch, command):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    assert main([command, "--trust-remote-code", str(tiny("moe"))]) == 0
    out, err = capsys.readouterr()
    assert str(tiny("moe")) in out + err and "--trust-remote-code has no effect" in err


def test_info(run):
    kernels = json.loads(run("info", "--json").out)["kernels"]
    usable = {row["backend"] for row in kernels if not row["unavailable"]}
    assert usable >= {"reference", *TIERS}
    text = run("info").out
    assert all(row["name"] in text and (row["unavailable"] or "") in text for row in kernels)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", " "], "the prompt is empty"),
        (["generate", "z" * 600], "the prompt is too long"),
        (["generate", "-"], "standard input is not UTF-8"),
        (["generate", "hi", "--raw", "--system", "x"], "--system needs the chat template"),
        (["generate", "hi", "--raw", "--reasoning-effort=low"], "needs the chat template"),
        (["chat", "--reasoning-effort=some"], "reasoning_effort must be one of"),
        (["generate", "hi", "--temperature", "nan"], "temperature"),
        (["generate", "hi", "--kv-cache-memory-bytes", 2**50], "too little memory"),
        (["generate", "hi", "--device", "xpu"], "does not run on xpu"),
        (["chat", "--top-p", 0], "top_p"),
        (["chat", "--kv-cache-dtype", "int2"], "choose from auto, int8, fp8"),
        (["explain", "--kv-cache-dtype-skip-layers", 0, -1], "layers 0 to 1"),
        (["explain", "--op-backends", "experts"], "OP=BACKEND"),
        (["explain", "-pp", 2], "vLLM's --pipeline-parallel-size is not implemented; tensor_"),
        (["chat", "--enable-lora"], "merge the adapter"),
        (["chat", "--chat-template", "absent.jinja"], "absent.jinja"),
        (["chat", "--gpu-memory-utilization", 1e-9], "gpu_memory_utilization=1e-09 allows"),
        (["bench", "quality", "--baseline=a", "--revision=b"], "--revision cannot"),
        (["bench", "--repeats", 0], "repeats"),
        (["bench", "kv", "--device", "meta"], "unknown device"),
        (["bench", "quality", "--text", "absent.txt"], "absent.txt"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_is_one_line_before_the_weights_load(run, monkeypatch, arguments, message):
    monkeypatch.setattr(model, "load_decoder", lambda *_: pytest.fail("the weights were loaded"))
    out, err = run(*arguments, stdin="hi".encode("utf-16"), code=1)
    *_, last = err.splitlines()
    assert not out and last.startswith("verikern: error: ") and message in last


@pytest.mark.parametrize(
    "arguments", [[], ["dance"], ["generate"], ["explain", "--max-model-len=x"]]
)
def test_wrong_usage_exits_with_2(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: verikern" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["generate", "hi"], ["generate", "hi", "--json"], ["bench"]])
def test_nan_logits_are_a_failure(run, tiny, tmp_path, command):
    folder = edit_tensors(
        copy(tiny("dense"), tmp_path), lambda t: t["model.norm.weight"].fill_(math.nan)
    )
    assert "logits were NaN" in run(*command, "--backend=reference", folder=folder, code=1).err


def test_every_llm_argument_has_a_flag():
    names = [field.name for field in fields(Options)]
    assert ["model", *names, "others"] == list(signature(vk.LLM).parameters)
    for name in names:
        args, _ = parser().parse_known_args(["explain", f"--{name.replace('_', '-')}", "1"])
        assert name in args


def test_help_does_not_load_torch():
    script = (
        "import sys, verikern.cli.main as m; sys.modules['torch'] = None; m.main(['chat', '-h'])"
    )
    assert "--kv-cache-dtype" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize(
    ("end", "code"),
    [
        (lambda process: process.send_signal(signal.SIGINT), 130),
        pytest.param(lambda process: process.stdout.close(), 141, marks=pytest.mark.slow),
    ],
    ids=["sigint", "closed pipe"],
)
def test_a_real_process_ends_cleanly_in_the_middle_of_an_answer(tiny, tmp_path, end, code):
    folder = copy(tiny("dense"), tmp_path, max_position_embeddings=100_000)
    flags = "--max-tokens=99000", "--ignore-eos", "--temperature=1", "--seed=0"
    with subprocess.Popen(
        [*COMMAND, "generate", "hi", "--model", folder, *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            assert process.stdout.read(1)
            end(process)
            errors = process.stderr.read().decode()
            assert process.wait() == code
        finally:
            process.kill()
    assert "Traceback" not in errors and "Exception" not in errors
