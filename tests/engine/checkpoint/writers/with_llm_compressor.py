"""Quantizes models with llm-compressor, as its examples do, and decodes them with it."""

from compressed_tensors import ModelCompressor
from compressed_tensors.offload import remove_dispatch
from compressed_tensors.quantization import disable_quantization
from datasets import Dataset
from jobs import run
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from llmcompressor.modifiers.smoothquant import SmoothQuantModifier
from llmcompressor.utils import load_context
from transformers import AutoModelForCausalLM, AutoTokenizer

WHAT = {"targets": "Linear", "ignore": ["lm_head"]}
KV = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
#: Those that calibrate. Any other name is that of a preset scheme, which rounds to nearest.
RECIPES = {
    "gptq": lambda: GPTQModifier(scheme="W4A16", **WHAT),
    "smoothquant": lambda: [SmoothQuantModifier(), GPTQModifier(scheme="W8A8", **WHAT)],
    "static": lambda: QuantizationModifier(scheme="FP8", kv_cache_scheme=KV, **WHAT),
}


def write(source, scheme, folder, samples):
    with load_context():
        model = AutoModelForCausalLM.from_pretrained(source)
    if scheme in RECIPES:
        tokenizer, data = AutoTokenizer.from_pretrained(source), Dataset.from_list(samples)
        oneshot(model=model, processor=tokenizer, recipe=RECIPES[scheme](), dataset=data)
    else:
        oneshot(model=model, recipe=QuantizationModifier(scheme=scheme, **WHAT))
    model.save_pretrained(folder)
    # Saving compressed it in place. It is not read back, as transformers would miss the experts.
    remove_dispatch(model, onload_tensors=True)
    ModelCompressor.from_pretrained_model(model).decompress_model(model.float())
    return model.apply(disable_quantization)  # of the activations


run(write)
