"""Beside llama.cpp itself, on real models and vocabularies.

They are skipped unless VERIKERN_PEERS names the folder that benchmarks/install_peers.sh filled.
"""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub as hub
import pytest
from gguf_editing import write
from llama_cpp_tools import VARIABLE, LlamaCpp
from tiny_models import TIERS, generate

import verikern as vk
from verikern.bench import quality
from verikern.engine.checkpoint.gguf.header import read_header
from verikern.engine.text.tokenizer_gguf import SPLITTINGS, suggested_in, tokenizer_in
from verikern.registry.threads import forced_threads

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(VARIABLE not in os.environ, reason=f"{VARIABLE} is not set"),
]
REAL = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
_PIECES = (
    *("the", "Word", "CAPS", "camelCase", "it's", "I'LL", "naïve", "слово", "漢字", "かな", "한글"),
    *("1", "42", "2024", "1234567", "3.14", ".", ",", "...", "/", "()", "#", "=>", "$", "🦙", "—"),
    *(" ", " ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n"),
)
TEXTS = [
    quality.TEXT.read_text(encoding="utf-8")[:4000],
    *("".join(random.Random(seed).choices(_PIECES, k=seed % 24)) for seed in range(300)),
]


@pytest.fixture(scope="module")
def llama_cpp(tmp_path_factory):
    return LlamaCpp(os.environ[VARIABLE], tmp_path_factory.mktemp("programs"))


def check_tokens(llama_cpp, path, texts=TEXTS):
    metadata = read_header(path).metadata
    backend = tokenizer_in(metadata, path.name).backend
    expected, ends = llama_cpp.tokenize(path, texts)
    ids = (encoding.ids for encoding in backend.encode_batch(texts))
    assert [text for text, a, b in zip(texts, ids, expected, strict=True) if a != b] == []
    return suggested_in(metadata, path.name).ends, ends


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "llama-bpe", "qwen35", "gemma-4"])
def test_the_ids_of_real_vocabularies(llama_cpp, name):
    ours, theirs = check_tokens(llama_cpp, llama_cpp.source / f"models/ggml-vocab-{name}.gguf")
    assert ours and ours <= theirs  # it also stops at some markers for filling in code


@pytest.mark.parametrize("pre", {one: name for name, one in SPLITTINGS.items() if one[0]}.values())
def test_the_ids_with_each_way_of_splitting(llama_cpp, pre, tmp_path):
    """Its merges join any two bytes, so that a wrong split shows in the ids."""
    metadata = read_header(llama_cpp.source / "models/ggml-vocab-gpt-2.gguf").metadata
    single = metadata["tokenizer.ggml.tokens"][:256]
    pairs = [(left, right) for left in single for right in single]
    random.Random(0).shuffle(pairs)
    own = {"model": "gpt2", "pre": pre, "bos_token_id": 0, "eos_token_id": 0}
    own["tokens"] = ["<s>", *single, *map("".join, pairs), "Ġthe"]
    own["merges"] = list(map(" ".join, pairs))
    keys = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    path = write(tmp_path / "a.gguf", {"general.architecture": "llama"} | keys, {})
    # Kimi's own pattern splits a word at a capital, as ours does, and llama.cpp's does not.
    check_tokens(llama_cpp, path, list(map(str.lower, TEXTS)) if pre == "kimi-k2" else TEXTS)


@pytest.fixture(scope="module", params=REAL)
def real(request, llama_cpp, tmp_path_factory):
    """A real model's name and its Q4_K_M file, which is made once and kept beside llama.cpp."""
    path = llama_cpp.source.parent / f"{request.param}-Q4_K_M.gguf"
    if not path.exists():
        files = ["*.json", "*.txt", "*.safetensors"]
        folder = hub.snapshot_download(REAL[request.param], allow_patterns=files)
        whole = tmp_path_factory.mktemp("real") / "whole.gguf"
        llama_cpp.convert([[folder, "--outtype", "bf16", "--outfile", whole]])
        shutil.move(llama_cpp.quantize(whole, "Q4_K_M"), path)
        whole.unlink()
    return REAL[request.param], path


def test_generate_answers_with_no_other_file(real, tmp_path):
    command = [Path(sys.executable).with_name("verikern"), "generate", "--model", real[1]]
    empty = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    question = "What is the capital of France? Answer briefly."
    done = subprocess.run(
        [*command, question], env=os.environ | empty, capture_output=True, text=True, check=True
    )
    assert "Paris" in done.stdout and "cut off" not in done.stderr


def test_a_real_file_beside_llama_cpp_and_under_the_invariance_contract(real, llama_cpp):
    name, path = real
    check_tokens(llama_cpp, path)
    llm = vk.LLM(path, backend=TIERS[-1], max_model_len=512, max_num_batched_tokens=48)
    engine, plan = llm._engine, llm._engine.plan
    assert plan.weight_bytes <= 1.1 * path.stat().st_size and not vk.notices()
    assert all(selection.require().invariant for selection in plan.selections)

    window = quality.windows(engine.prompts.tokenizer, quality.TEXT)[0][:129]
    prompts = [window[:3], window[:70], window[:90]]
    params = {"temperature": 0.8, "seed": 1, "max_tokens": 6, "ignore_eos": True, "logprobs": 3}
    together = [result.outputs for result in generate(llm, prompts, **params)]
    with forced_threads(1):  # and now from the prefix cache
        alone = [generate(llm, [prompt], **params)[0] for prompt in prompts]
    assert together == [result.outputs for result in alone] and alone[-1].num_cached_tokens

    def scored(model, **options):
        engine = vk.LLM(model, max_model_len=512, **options)._engine
        return [quality.logits(engine, window[:-1])]

    ours, theirs, original = scored(path), [llama_cpp.logits(path, window[:-1])], scored(name)
    apart, lost = (quality.compare(one, theirs, [window])["kl"] for one in (ours, original))
    print(f"{path.name}: KL {apart:.4f} from llama.cpp, which has {lost:.4f} from the original")
    # Both round activations, each in its own way. That must matter far less than the weights do.
    assert apart < lost / 4
