"""Quantizes models with GPTQModel, and reads them with its plain PyTorch kernels."""

from functools import partial

import torch
from gptqmodel import BACKEND, GPTQModel
from gptqmodel.quantization.config import AWQConfig, FP8Config, GPTQConfig
from jobs import run

EXCEPTIONS = {r"+:.*\.o_proj": {"group_size": 32}, r"+:.*attn": {"bits": 8}, r"-:.*\.0\.mlp": {}}
CONFIGS = {
    "gptq": GPTQConfig,
    "gptq-asymmetric": partial(GPTQConfig, sym=False),
    "gptq-dynamic": partial(GPTQConfig, dynamic=EXCEPTIONS),
    "gptq-static-groups": partial(GPTQConfig, desc_act=True, static_groups=True),
    "gptq-act-order": partial(GPTQConfig, desc_act=True, group_size=32),
    "gptq-8-bits": partial(GPTQConfig, bits=8, sym=False, group_size=32),
    "awq": AWQConfig,
    "awq-asymmetric": partial(AWQConfig, sym=False),
    "fp8": FP8Config,
    "fp8-tensor": partial(FP8Config, weight_scale_method="tensor"),
    "fp8-block": partial(FP8Config, weight_scale_method="block", weight_block_size=[128, 128]),
}


def write(source, scheme, folder, samples):
    model = GPTQModel.load(source, CONFIGS[scheme](device="cpu"))
    model.quantize(samples)
    model.save(folder)
    return GPTQModel.load(folder, backend=BACKEND.TORCH, device="cpu", dtype=torch.float16)


run(write)
