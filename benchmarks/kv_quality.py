"""Each KV format's mean KL from an unquantized cache, beside a plain version of the format.

The plain version rounds keys and values in PyTorch, as the format's usual description has it (an
unsigned Hadamard rotation, fp16 norms and scales, no calibration), and caches the result in bf16.
Both skip the same layers. The head size must be a power of two.
"""

from dataclasses import dataclass, replace

import torch
from common import model_parser, table_head
from torch import Tensor

from verikern.bench import quality
from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options
from verikern.engine.runtime.engine import Engine
from verikern.ops.definitions import KvWriteKernel
from verikern.ops.op import Bound
from verikern.reference.formats.kv_codecs import Codec, Fp8, Uniform
from verikern.reference.formats.kv_formats import KV_FORMATS
from verikern.reference.formats.kv_layout import KvLayout
from verikern.reference.formats.turboquant import centroids


def plainly_rounded(codec: Codec, x: Tensor) -> Tensor:
    x = x.float()
    if isinstance(codec, Fp8):
        largest = torch.finfo(codec.dtype).max
        return x.clamp(-largest, largest).to(codec.dtype).float()
    if isinstance(codec, Uniform):
        low, high = x.aminmax(dim=-1, keepdim=True)
        step = ((high - low) / (2**codec.bits - 1)).clamp(min=1e-8)
        return ((x - low) / step + 0.5).floor() * step.half() + low.half()
    dim, hadamard = x.shape[-1], torch.ones(1, 1)
    while len(hadamard) < dim:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    norm, levels = x.norm(dim=-1, keepdim=True), centroids(codec.bits)
    codes = torch.bucketize(
        x / (norm + 1e-8) @ hadamard, (levels[1:] + levels[:-1]) / 2, right=True
    )
    unit = torch.nn.functional.normalize(levels[codes], dim=-1)
    return unit @ hadamard / dim**0.5 * norm.half()


@dataclass
class RoundingWrite:
    write: KvWriteKernel
    layout: KvLayout

    def bind(self, key: Tensor, value: Tensor, slots: Tensor, pages: Tensor) -> Bound:
        write = self.write.bind(key, value, slots, pages)

        def call() -> None:
            key.copy_(plainly_rounded(self.layout.key, key))
            value.copy_(plainly_rounded(self.layout.value, value))
            write()

        return call


def plain_version(model: str, options: Options) -> Engine:
    blocks = Model(model, options).plan.blocks
    engine = Model(model, replace(options, kv_cache_dtype="auto")).load()
    for one, paged in zip(blocks, engine.runner.states, strict=True):
        if one.state and one.state.quantized:
            paged.kernels["write"] = RoundingWrite(paged.kernels["write"], one.state.layout)
    return engine


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("formats", nargs="*", default=[f for f in KV_FORMATS if f != "auto"])
    parser.add_argument("--windows", type=int, default=8, help=f"of {quality.WINDOW} tokens")
    args = parser.parse_args()
    base = Options(max_model_len=quality.WINDOW, enable_prefix_caching=False)
    model = Model(args.model, base)
    cut = quality.windows(model.prompts().tokenizer, quality.TEXT)[: args.windows]
    baseline = list(quality.predictions(model.load(), cut))

    def kl(engine: Engine) -> float:
        return float(quality.compare(baseline, quality.predictions(engine, cut), cut)["kl"])

    print(table_head("format", "KL", "plain", "ratio"))
    for name in args.formats:
        options = replace(base, kv_cache_dtype=name)
        ours, plain = kl(Model(args.model, options).load()), kl(plain_version(args.model, options))
        print(f"| {name} | {ours:.4f} | {plain:.4f} | {ours / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
