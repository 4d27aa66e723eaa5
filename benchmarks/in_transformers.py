"""A transformers model's speed with its own experts and with ours, taking turns in one process."""

import statistics
import time

import torch
from common import model_parser, table_head
from transformers import AutoModelForCausalLM

import verikern as vk

PROMPT, STEPS = 32, 16


@torch.inference_mode()
def decode_rate(model: torch.nn.Module) -> float:
    """Tokens a second at batch 1, after the prompt."""
    tokens = torch.randint(model.config.vocab_size, (1, PROMPT + STEPS))
    cache = model(tokens[:, :PROMPT]).past_key_values
    start = time.perf_counter()
    for token in tokens[:, PROMPT:].split(1, dim=1):
        model(token, past_key_values=cache).logits.argmax(-1)
    return STEPS / (time.perf_counter() - start)


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    stock = model.config._experts_implementation
    print(table_head("experts", "tokens/s", "stock", "ratio"))
    for quantization in (None, "int8", "int4"):
        vk.use_experts(model, quantization=quantization)
        rates: dict[str, list[float]] = {"verikern": [], stock: []}
        for _ in range(args.repeats):
            for implementation, measured in rates.items():
                model.set_experts_implementation(implementation)
                measured.append(decode_rate(model))
        ours, theirs = map(statistics.median, rates.values())
        print(f"| {quantization or 'bf16'} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}x |")


if __name__ == "__main__":
    main()
