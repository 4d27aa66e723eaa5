"""Each weight format's distance from bf16 and its size, beside its peer's, on the same text.

A plain peer rounds the weights to the nearest code in PyTorch and runs them in bf16, with the LM
head and the activations left alone: fp8 with a scale for each row, and mxfp4 with the scale of the
OCP specification. llama.cpp runs its own file, and its size is that file's. "calibrated" is
what `verikern quantize` writes.
"""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import torch
from common import model_parser, table_head
from peers import llama
from peers.install import DEFAULT_DIR, install, local_folder
from torch import Tensor

from verikern.bench import quality
from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options
from verikern.engine.quantizing.quantize import quantize
from verikern.engine.runtime.engine import Engine

OURS = ("int8", "fp8", "mxfp4", "int4")
ROWS = ("int8", "Q8_0", "fp8", "plain-fp8", "mxfp4", "plain-mxfp4", "int4", "calibrated", "Q4_0")
OPTIONS = Options(dtype="bfloat16", max_model_len=quality.WINDOW, enable_prefix_caching=False)


def plain_fp8(weight: Tensor) -> Tensor:
    scale = weight.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def plain_mxfp4(weight: Tensor) -> Tensor:
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    blocks = weight.unflatten(-1, (-1, 32))
    scale = 2 ** (blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30).log2().floor() - 2)
    nearest = values[torch.bucketize(blocks.abs() / scale, (values[1:] + values[:-1]) / 2)]
    return (nearest * blocks.sign() * scale).flatten(-2)


def plainly_rounded(model: str, rounding: Callable[[Tensor], Tensor]) -> Engine:
    engine = Model(model, OPTIONS).load()
    for _, parts in engine.decoder.blocks:
        for linear in (k for name in ("qkv", "out") if name in parts for k in parts[name].kernels):
            weight = linear.rows(torch.arange(linear.spec.out_features))
            linear.load(rounding(weight.float()).bfloat16())
        if experts := parts.get("experts"):
            for expert, (gate_up, down) in enumerate(zip(*experts.dequantized(), strict=True)):
                weights = *gate_up.chunk(2), down
                for part, weight in zip(("gate", "up", "down"), weights, strict=True):
                    experts.load(expert, part, rounding(weight.float()).bfloat16())
    return engine


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help=f"of {', '.join(ROWS)}")
    parser.add_argument("--windows", type=int, default=8, help=f"of {quality.WINDOW} tokens")
    parser.add_argument("--peers-dir", type=Path, default=DEFAULT_DIR)
    parser.add_argument("--calibrated", type=Path, help="its folder, if it has been written")
    args = parser.parse_args()
    model = Model(args.model, OPTIONS)
    cut = quality.windows(model.prompts().tokenizer, quality.TEXT)[: args.windows]
    baseline = list(quality.predictions(model.load(), cut))

    def measure(row: str) -> tuple[Iterable[Tensor], int | None]:
        if row in OURS:
            engine = Model(args.model, replace(OPTIONS, quantization=row)).load()
            return quality.predictions(engine, cut), engine.plan.weight_bytes
        if row == "calibrated":
            with tempfile.TemporaryDirectory() as empty:
                if not args.calibrated:
                    quantize(str(args.model), Path(empty))
                engine = Model(args.calibrated or empty, OPTIONS).load()
            return quality.predictions(engine, cut), engine.plan.weight_bytes
        if rounding := {"plain-fp8": plain_fp8, "plain-mxfp4": plain_mxfp4}.get(row):
            return quality.predictions(plainly_rounded(args.model, rounding), cut), None
        install(args.peers_dir, "llama.cpp")
        path = llama.gguf(local_folder(args.model), args.peers_dir, row)
        return llama.predictions(path, args.peers_dir, cut), path.stat().st_size

    print(table_head("weights", "KL", "top-1 agreement", "perplexity", "bf16's", "MB"))
    for row in args.rows:
        predictions, nbytes = measure(row)
        r = quality.compare(baseline, predictions, cut)
        print(
            f"| {row} | {r['kl']:.4f} | {r['top1_agreement']:.1%} | {r['perplexity']:.2f} "
            f"| {r['baseline_perplexity']:.2f} | {f'{nbytes / 1e6:.1f}' if nbytes else ''} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
