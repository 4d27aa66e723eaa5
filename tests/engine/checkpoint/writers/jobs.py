"""The loop that both writers share. Their one argument is a JSON file from the test."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file


def run(write):
    """`write` saves a quantized model, and returns a model that computes what it stands for."""
    order = json.loads(Path(sys.argv[1]).read_text())
    samples = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in order["samples"]]
    for job in order["jobs"]:
        model = write(job["source"], job["scheme"], job["folder"], samples)
        with torch.no_grad():
            logits = model(torch.tensor([order["tokens"]])).logits[0].float()
        save_file({"logits": logits}, job["logits"])
