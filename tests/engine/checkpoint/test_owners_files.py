"""What llm-compressor and GPTQModel write loads, and gives the logits that they read from it.

They pin other versions than ours, so they get an environment of their own, which is made once.
"""

import hashlib
import json
import os
import subprocess
import venv
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from quantized_checkpoints import matrices
from ready_models import SIZES
from safetensors.torch import load_file
from tiny_models import MOE, TIERS, build, byte_level_tokenizer, random_ids

import verikern as vk
from verikern.bench.quality import logits
from verikern.reference.formats.weight_formats import WeightFormat

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parent / "writers"
INSTALLS = (
    [f"torch=={torch.__version__.partition('+')[0]}", "-r", str(SCRIPTS / "requirements.txt")],
    ["--no-deps", "gptqmodel==7.7.0"],
)
TOKENS = random_ids(48)
MODELS = {
    "llama": {"num_key_value_heads": 4},
    "qwen2": {"tie_word_embeddings": True},
    "mixtral": MOE,
    "qwen3_moe": MOE | {"moe_intermediate_size": 128},
    "granitemoe": MOE | {"tie_word_embeddings": True, "attention_multiplier": 0.2},
}
#: For each writer, the schemes that every model gets, and those that only Llama gets.
SCHEMES = {
    "llm_compressor": (
        ["gptq", "FP8_DYNAMIC", "W8A8"],
        ["smoothquant", "static", "FP8_BLOCK", "W4A16_ASYM", "W8A16", "W4A8"],
    ),
    "gptqmodel": (
        ["gptq", "awq", "fp8"],
        [
            *("gptq-asymmetric", "gptq-dynamic", "gptq-static-groups"),
            *("gptq-act-order", "gptq-8-bits"),
            *("awq-asymmetric", "fp8-tensor", "fp8-block"),
        ],
    ),
}
#: Of the logits' norm. There are about thirty roundings on the way to them: GPTQModel's are to
#: fp16, and llm-compressor's are sums in fp32 of a few hundred terms.
ERRORS = {"gptqmodel": 30**0.5 * 2**-11, "llm_compressor": (30 * 256) ** 0.5 * 2**-24}


@pytest.fixture(scope="module")
def python():
    pins = INSTALLS[0][0], INSTALLS[1], (SCRIPTS / "requirements.txt").read_text()
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "verikern-tests")
    folder = cache / f"writers-{hashlib.sha256(repr(pins).encode()).hexdigest()[:12]}"
    python, done = folder / "bin" / "python", folder / "complete"
    with FileLock(folder.with_suffix(".lock")):
        if not (done.exists() and python.exists()):
            venv.create(folder, clear=True, symlinks=True, with_pip=True)
            for arguments in INSTALLS:
                subprocess.run([python, "-m", "pip", "install", "-q", *arguments], check=True)
            done.touch()
    return python


def write(python, writer, folder):
    """Runs the writer once for all of its schemes, as it is slow to start."""
    everywhere, llama_only = SCHEMES[writer]
    jobs = []
    for name, settings in MODELS.items():
        source = folder / name
        build(name, **SIZES | settings).bfloat16().save_pretrained(source)
        byte_level_tokenizer().save_pretrained(source)
        for scheme in everywhere + llama_only * (name == "llama"):
            to = f"{source}-{scheme}"
            jobs.append(
                {"source": str(source), "scheme": scheme, "folder": to, "logits": f"{to}.st"}
            )
    samples = [random_ids(256, seed) for seed in range(1, 5)]
    order = folder / "order.json"
    order.write_text(json.dumps({"jobs": jobs, "samples": samples, "tokens": TOKENS}))
    settings = {
        "HF_HUB_OFFLINE": "1",
        "GPTQMODEL_CPU_WORKERS": "2",  # it does not start with fewer
        "GPTQMODEL_DISABLE_PACK_EXT": "1",  # these two would compile for longer than they save
        "TORCHDYNAMO_DISABLE": "1",
    }
    command = [python, SCRIPTS / f"with_{writer}.py", order]
    subprocess.run(command, cwd=folder, env=os.environ | settings, check=True, timeout=900)
    return jobs


@pytest.mark.parametrize("writer", SCHEMES)
def test_the_logits_are_the_writers_own(python, writer, tmp_path, monkeypatch):
    def engine(folder, backend, dtype):
        return vk.LLM(folder, backend=backend, dtype=dtype, max_model_len=64)._engine

    # The reference then rounds no activations, so that nothing hides an error in the weights.
    monkeypatch.setattr(WeightFormat, "quantizes_activations", False)
    errors = {}
    for job in write(python, writer, tmp_path):
        folder, expected = Path(job["folder"]), load_file(job["logits"])["logits"]
        exact = engine(folder, "reference", "float32")
        assert any(tensor.packing for tensor in exact.plan.weights.tensors)
        distances = (logits(exact, TOKENS) - expected).norm(dim=1) / expected.norm(dim=1)
        # The median leaves out tokens that rounding sends to other experts.
        errors[folder.name] = float(distances.median())
        held = matrices(engine(folder, TIERS[-1], "bfloat16"))
        torch.testing.assert_close(held, matrices(exact), atol=0, rtol=0)
    print(errors)
    assert not {name: error for name, error in errors.items() if not error < ERRORS[writer]}
