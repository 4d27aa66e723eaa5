"""The commands and their flags. Each command is run by the module of its name."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from importlib.metadata import version
from pathlib import Path

from ..engine.planning.defaults import DEFAULT_BATCHED_TOKENS, DEFAULT_MODEL, DEFAULT_SEQS
from ..server.settings import Settings
from . import flag_values
from .vllm_flags import Parser, add_vllm_flags

DEFAULT_MAX_TOKENS = 512


def parser() -> ArgumentParser:
    root = Parser(prog="verikern", description="LLM inference on verified kernels.")
    root.add_argument("--version", action="version", version=f"verikern {version('verikern')}")
    commands = root.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *, json: bool = True) -> ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        if json:
            sub.add_argument("--json", action="store_true", help="print the result as JSON")
        return sub

    generate = command("generate", "answer one prompt")
    generate.add_argument("prompt", help="the prompt, or - to read it from standard input")
    generate.add_argument(
        "--raw", action="store_true", help="continue the text, with no chat template"
    )
    chat = command("chat", "hold a conversation", json=False)
    chat.add_argument(
        "--history",
        action=BooleanOptionalAction,
        default=True,
        help="keep what you type in a private file, for the arrow keys; default: on",
    )
    for sub in (generate, chat):
        sub.add_argument("--system", help="a system message")
        sub.add_argument(
            "--reasoning-effort",
            metavar="LEVEL",
            help="for a model that thinks before it answers: none, low, medium or high",
        )
        _sampling_flags(sub)
    serve = command("serve", "serve OpenAI's and Anthropic's HTTP APIs", json=False)
    _server_flags(serve)
    _image_flags(command("image", "make an image with a diffusers DiT, Flux or QwenImage pipeline"))
    explain = command("explain", "show a model's kernels and memory, without loading its weights")
    explain.add_argument(
        "-v", "--verbose", action="store_true", help="also say why every other kernel lost"
    )
    _quantize_flags(command("quantize", "calibrate a model's weights, and save them in 4 bits"))
    command("info", "show this machine's features and the kernels it can run")
    _conform_flags(command("conform", "check this machine's kernels against their references"))
    bench = command("bench", "measure speed beside this machine's ceilings, or a format's quality")
    bench.add_argument(
        "what",
        nargs="?",
        choices=("speed", "quality", "sampler", "kv", "moe"),
        default="speed",
        help="speed (the default) and quality measure a model; the others, single kernels",
    )
    bench.add_argument("--repeats", type=int, default=3, help="speed: runs to take the median of")
    bench.add_argument(
        "--baseline", metavar="MODEL", help="quality: what a quantized checkpoint was made from"
    )
    bench.add_argument("--text", help="quality: a UTF-8 file to measure on, in place of ours")
    for sub in (generate, chat, serve, explain, bench):
        _model_flags(sub)
    for sub in (chat, serve, explain):
        sub.add_argument(
            "model_tag", nargs="?", default=SUPPRESS, metavar="MODEL", help="the same as --model"
        )
    for sub in (serve, explain, bench):  # elsewhere it is a sampling flag
        sub.add_argument(
            "--seed", type=int, default=SUPPRESS, metavar="N", help="for requests that have none"
        )
    for sub in (generate, chat, serve, explain):
        add_vllm_flags(sub)
    serve.set_defaults(disable_log_stats=False)
    return root


def _server_flags(sub: ArgumentParser) -> None:
    flag = sub.add_argument_group("server", argument_default=SUPPRESS).add_argument
    flag("--host", help=f"default {Settings.host}")
    flag("--port", type=int, help=f"default {Settings.port}; 0 takes a free one")
    flag(
        "--api-key",
        action="append",
        dest="api_keys",
        metavar="KEY",
        help="what /v1 asks of clients; may be repeated; default: the lines of $VERIKERN_API_KEY",
    )
    flag(
        "--allowed-origins",
        action="extend",
        type=flag_values.origins,
        default=[],
        metavar="ORIGINS",
        help="web pages that may call it: origins with commas between, or a JSON list; * is any",
    )
    flag("--served-model-name", metavar="NAME", help="what clients call it; default: as --model")
    flag(
        "--max-queued-requests",
        type=int,
        metavar="N",
        help=f"beyond --max-num-seqs, before 429; default {Settings.max_queued_requests}",
    )
    flag(
        "--shutdown-timeout",
        type=float,
        metavar="SECONDS",
        help=f"for requests to finish after SIGTERM; default {Settings.shutdown_timeout:g}",
    )
    flag(
        "--log-stats-interval",
        type=float,
        metavar="SECONDS",
        help=f"default {Settings.log_stats_interval:g}",
    )
    flag("--enable-vllm-metric-names", action="store_true", help="export vLLM's beside our own")


def _image_flags(sub: ArgumentParser) -> None:
    flag = sub.add_argument
    flag("--model", required=True, help="a Hub name or a folder")
    flag("--prompt", required=True, help="the text; for DiT, a class's name or number")
    flag(
        "-o", "--output", metavar="FILE", help="default: out.png, or out-2.png if that exists, ..."
    )
    flag("--seed", type=int, metavar="N", help="default: a random one, which is printed")
    flag("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    flag("--dtype", default="auto", help="auto, bfloat16, float16 or float32")
    flag(
        "--cache-dit",
        action=BooleanOptionalAction,
        help="skip blocks in steps that change little; default $VERIKERN_CACHE_DIT",
    )
    flag(
        "--breakable-cuda-graph",
        action="store_true",
        help="replay the transformer as CUDA graphs; turns Cache-DiT off",
    )
    flag = sub.add_argument_group(
        "pipeline", "Each defaults to the pipeline's own value.", argument_default=SUPPRESS
    ).add_argument
    flag("--num-inference-steps", "--steps", type=int, metavar="N")
    for name in ("height", "width"):
        flag(f"--{name}", type=int, metavar="PIXELS")
    for name in ("guidance-scale", "true-cfg-scale"):
        flag(f"--{name}", type=float, metavar="X")
    flag("--negative-prompt", metavar="TEXT")


def _quantize_flags(sub: ArgumentParser) -> None:
    flag = sub.add_argument
    flag("model", metavar="MODEL", help="a Hub name or a folder, with unquantized safetensors")
    flag("-o", "--output", required=True, metavar="FOLDER", help="a new or empty folder")
    flag("--text", metavar="FILE", help="a UTF-8 file to calibrate on, in place of ours")
    flag("--revision", metavar="NAME", help="a branch, tag or commit on the Hub")


def _conform_flags(sub: ArgumentParser) -> None:
    flag = sub.add_argument
    flag("kernels", nargs="*", metavar="KERNEL", help="such as linear, avx2 or 'kv_*/cuda'")
    which = sub.add_mutually_exclusive_group().add_argument
    which("--all", action="store_true", help="every case, and not a sample; it takes minutes")
    which("--regular", action="store_true", help="every case but the long tail and real sizes")
    which("--case", default="*", metavar="ID", help="one case, or those that match a pattern")
    which("--replay", metavar="FILE", help="rerun a call that --debug shadow saved")
    flag(
        "--shard",
        type=flag_values.shard,
        default=(1, 1),
        metavar="I/N",
        help="one of N parts of the cases",
    )
    flag("--no-guards", action="store_true", help="leave guarding to a sanitizer")
    flag("--junit", metavar="FILE", help="also write the results as JUnit XML")
    flag("--record", type=Path, metavar="FILE", help="also write them as the kernels' evidence")
    flag("--emulator", metavar="NAME", help="what this runs in, if it is not real hardware")
    flag(
        "--require",
        action="append",
        default=[],
        metavar="BACKEND",
        help="fail unless it ran on hardware; may be repeated",
    )


def _sampling_flags(sub: ArgumentParser) -> None:
    about = "The model's generation_config.json comes before these defaults."
    flag = sub.add_argument_group("sampling", about, argument_default=SUPPRESS).add_argument
    flag("--max-tokens", type=int, help=f"default {DEFAULT_MAX_TOKENS}; no limit in a typed chat")
    flag("--temperature", type=float, help="default 0, or 1 if a filter or a seed is given")
    for name in ("top-k", "min-tokens", "seed"):
        flag(f"--{name}", type=int, metavar="N")
    for name in ("top-p", "min-p", "repetition-penalty", "presence-penalty", "frequency-penalty"):
        flag(f"--{name}", type=float, metavar="X")
    flag("--stop", action="append", metavar="TEXT", help="end at this text; may be repeated")
    flag("--ignore-eos", action="store_true")


def _model_flags(sub: ArgumentParser) -> None:
    flag = sub.add_argument_group("model", argument_default=SUPPRESS).add_argument
    flag(
        "--model",
        default=DEFAULT_MODEL,
        help="a Hub name, a folder, a GGUF file or REPOSITORY:Q4_K_M; default %(default)s",
    )
    flag("--revision", metavar="NAME", help="a branch, tag or commit on the Hub")
    flag("--tokenizer", metavar="MODEL", help="a Hub name or a folder; default: the model's own")
    flag("--tokenizer-revision", metavar="NAME")
    flag("--chat-template", metavar="FILE", help="a Jinja template, in place of the model's")
    flag("--device", help="auto, cpu, cuda or cuda:N")
    flag("--dtype", help="auto (the checkpoint's), bfloat16, float16 or float32")
    flag(
        "--quantization",
        "-q",
        metavar="FORMAT",
        help="convert the weights: int8, fp8, mxfp4 or int4",
    )
    flag("--backend", help="the best tier: auto, amx, avx512, avx2, neon, portable or reference")
    flag("--op-backends", action="append", metavar="OP=BACKEND", help="may be repeated")
    flag(
        "--kv-cache-dtype",
        metavar="FORMAT",
        help="auto, int8, fp8, fp8_e5m2, or turboquant_ and one of k8v4, 4bit_nc, k3v4_nc, 3bit_nc",
    )
    flag(
        "--kv-cache-dtype-skip-layers",
        nargs="*",
        metavar="LAYER",
        help="indices, sliding_window or full_attention; with none, every layer is quantized",
    )
    flag(
        "--kv-cache-memory-bytes",
        type=flag_values.count,
        metavar="N",
        help="such as 2G; default: a quarter of what is free",
    )
    flag(
        "--gpu-memory-utilization",
        type=float,
        metavar="X",
        help="the share of the device's memory for the model and its KV cache",
    )
    flag(
        "--max-model-len",
        type=flag_values.length,
        metavar="N",
        help="the most tokens of prompt and output; 4k is 4,000 and 4K is 4,096",
    )
    flag(
        "--max-num-batched-tokens",
        type=flag_values.count,
        metavar="N",
        help=f"default {DEFAULT_BATCHED_TOKENS}",
    )
    flag("--max-num-seqs", type=int, metavar="N", help=f"default {DEFAULT_SEQS}")
    flag(
        "--generation-config",
        metavar="FROM",
        help="sampling defaults: auto (the model's), vllm (none), or a folder",
    )
    flag("--enable-prefix-caching", action=BooleanOptionalAction, help="default: on")
    flag(
        "--speculative-config",
        type=flag_values.speculation,
        metavar="HOW",
        help="auto, none, or vLLM's JSON for the ngram method",
    )
    flag("--enforce-eager", action=BooleanOptionalAction, help="on a GPU, use no CUDA graphs")
    flag("--debug", metavar="shadow", help="check every kernel call against an fp64 oracle")
    flag(
        "--disable-log-stats",
        action=BooleanOptionalAction,
        help="no periodic line of throughput and load; by default only `serve` has it",
    )
    flag("--enable-logging-iteration-details", action="store_true", help="log every step")
    flag("--enable-mfu-metrics", action="store_true", help="log FLOPs and bytes a second")
    flag(
        "--tensor-parallel-size",
        "-tp",
        type=int,
        metavar="N",
        help="split the model over that many processes",
    )
