"""A cut-off, damaged, hostile or unsupported GGUF file gets a message that names the cause."""

import random
import re
import struct
import tracemalloc

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFEndian, GGUFReader
from gguf_editing import contents, edited, quantized, write
from gguf_models import FILES, MODELS, TALKING

import verikern as vk
from verikern.engine.checkpoint.gguf.header import read_header
from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options

LLAMA = (FILES / "llama.gguf").read_bytes()
NORM, QUERY = "blk.0.attn_norm.weight", "blk.0.attn_q.weight"
UNSUPPORTED = vk.UnsupportedError
MOST_MEMORY = 32 << 20


def refused(kind, message, path):
    with pytest.raises(kind, match=re.escape(message)) as caught:
        vk.LLM(path)
    assert len(str(caught.value).replace(str(path), "")) < 400


def opened(path):
    """Whether it was. Anything but a plain refusal is raised."""
    try:
        Model(path, Options(max_model_len=8)).prompts()
    except (ValueError, UNSUPPORTED, FileNotFoundError) as error:
        assert len(str(error).replace(str(path), "")) < 600 and str(error).isprintable()
        return False
    return True


@pytest.mark.parametrize("name", ["granite4", "sentencepiece"])
def test_the_header_is_what_gguf_reads(name):
    path = FILES / f"{name}.gguf"
    header, metadata = read_header(path), contents(name)[0]
    assert header.metadata.keys() == metadata.keys()
    for key, value in metadata.items():
        is_float = isinstance(value, float)
        assert (np.float32(header.metadata[key]) if is_float else header.metadata[key]) == value
    assert [(e.name, e.shape, e.type, e.offset, e.nbytes) for e in header.entries.values()] == [
        (t.name, tuple(t.shape[::-1]), t.tensor_type, t.data_offset, t.n_bytes)
        for t in GGUFReader(path).tensors
    ]


def with_bytes(at, new):
    return LLAMA[:at] + new + LLAMA[at + len(new) :]


def after(name):
    return LLAMA.index(name.encode()) + len(name)


def one_key(value):
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value


HUGE = struct.pack("<Q", 2**62)
DAMAGE = {
    "is not a GGUF file": b"",
    "Git LFS's pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "it starts b'<!DOCTYPE": b"<!DOCTYPE html>",
    "the header ends at byte": LLAMA[:10],
    "tensor output_norm.weight ends at byte": LLAMA[:-1],
    "tensors, and the limit is": with_bytes(8, HUGE),
    "keys, and the limit is": with_bytes(16, HUGE),
    "the name of key 0 ends at byte": with_bytes(24, HUGE),
    "the name of key 0 is '\\x1b": with_bytes(32, b"\x1b"),
    "key general.architecture is not UTF-8": with_bytes(after("architecture") + 12, b"\xff"),
    "key general.architecture has the unknown type 77": with_bytes(after("architecture"), b"M"),
    "key k has the unknown type 9": one_key(struct.pack("<IIQ", 9, 9, 1)),
    "with key k it has over": one_key(struct.pack("<II", 9, 8) + HUGE),
    "key k ends at byte": one_key(struct.pack("<IIQ", 9, 10, 10**6)),
    f"tensor {QUERY} has 200 dimensions": with_bytes(after(QUERY), b"\xc8"),
    f"tensor {QUERY} is BF16, and cannot have shape [32, 0]": with_bytes(after(QUERY) + 4, b"\0"),
    f"tensor {QUERY} is Q4_K, and cannot have shape": with_bytes(after(QUERY) + 20, b"\x0c"),
    f"tensor {QUERY} ends at byte": with_bytes(after(QUERY) + 4, HUGE),
    "does not start where the one before it ends": with_bytes(after(QUERY) + 24, bytes(8)),
    f"has the tensor {QUERY} twice": LLAMA.replace(b"attn_k.weight", b"attn_q.weight"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_header(message, tmp_path):
    (path := tmp_path / "model.gguf").write_bytes(DAMAGE[message])
    refused(ValueError, message, path)


def test_a_header_that_fills_a_large_file(tmp_path):
    with (path := tmp_path / "model.gguf").open("wb") as file:
        file.write(one_key(struct.pack("<IQ", 8, 2**31)))
        file.truncate(2**32)
    refused(ValueError, "with key k its header is over 64 MiB", path)


def test_other_versions_and_types(tmp_path):
    path = tmp_path / "model.gguf"
    for message, data in (
        ("GGUF version 1 is not read", with_bytes(4, b"\1")),
        (f"tensor {QUERY} has the type 99", with_bytes(after(QUERY) + 20, b"c")),
    ):
        path.write_bytes(data)
        refused(UNSUPPORTED, message, path)
    refused(UNSUPPORTED, "big-endian", edited("llama", tmp_path, endianess=GGUFEndian.BIG))
    for name, shape in ((NORM, 16), (QUERY, (32, 16))):
        whole_numbers = edited("llama", tmp_path, {}, {name: np.zeros(shape, np.int32)})
        refused(UNSUPPORTED, f"tensor {name} is I32, which is not implemented", whole_numbers)


@pytest.mark.parametrize(
    ("name", "key", "value", "kind", "message"),
    [
        ("llama", "general.architecture", "mamba", UNSUPPORTED, "'mamba' is not supported"),
        ("llama", "general.type", "adapter", UNSUPPORTED, "general.type is 'adapter'"),
        ("llama", "prism.hadamard.version", 1, UNSUPPORTED, "prism.hadamard.version is not"),
        ("llama", "llama.attention.max_alibi_bias", 8.0, UNSUPPORTED, "max_alibi_bias=8.0 is not"),
        ("llama", "llama.attention.causal", False, UNSUPPORTED, "attention.causal=False"),
        ("llama", "llama.attention.value_length", 4, UNSUPPORTED, "value_length=4"),
        ("llama", "llama.rope.scaling.type", "yarn", UNSUPPORTED, "rope_freqs.weight"),
        ("qwen3", "qwen3.pooling_type", 3, UNSUPPORTED, "pooling_type=3"),
        ("mixtral", "llama.expert_weights_scale", 2.0, UNSUPPORTED, "expert_weights_scale=2.0"),
        ("deepseek_v3", "deepseek2.expert_gating_func", 1, UNSUPPORTED, "expert_gating_func"),
        ("smollm3", "smollm3.feed_forward_length", [8, 8, 8, 4], UNSUPPORTED, "varies by layer"),
        ("llama", "llama.embedding_length", None, ValueError, "llama.embedding_length' is missing"),
        ("llama", "llama.block_count", 2, ValueError, "lacks the tensor blk.1."),
        ("llama", "llama.block_count", 10**9, ValueError, "block_count must be from 1 to 512"),
        ("llama", "llama.feed_forward_length", 9, ValueError, "calls for [9, 16]"),
        ("llama", "llama.rope.freq_base", float("nan"), ValueError, "freq_base must not be nan"),
        ("mixtral", "llama.expert_count", 10**9, ValueError, "expert_count must be from"),
        ("mixtral", "llama.expert_count", 4, ValueError, "ffn_gate_inp.weight has shape [3, 16]"),
        ("llama-fused", "llama.attention.head_count_kv", 1, ValueError, "attn_qkv."),
        ("gemma3", "gemma3.block_count", 5, UNSUPPORTED, "has the tensors blk.5."),
    ],
)
def test_a_key_is_honoured_or_refused(name, key, value, kind, message, tmp_path):
    refused(kind, message, edited(name, tmp_path, {key: value}))


@pytest.mark.parametrize(
    ("name", "tensor", "values", "kind", "message"),
    [
        ("llama", NORM, None, ValueError, f"lacks the tensor {NORM}"),
        ("llama", "token_embd.weight", None, ValueError, "token_embd.weight' is missing"),
        ("llama", QUERY, np.ones((16, 32), np.float32), ValueError, "calls for [32, 16]"),
        ("llama", "blk.0.attn_q.scale", np.ones(1, np.float32), UNSUPPORTED, "attn_q.scale"),
        ("llama", "rope_freqs.weight", np.ones(3, np.float32), ValueError, "of 4 numbers"),
        ("llama", "rope_freqs.weight", np.zeros(4, np.float32), ValueError, "out of range"),
        (
            "deepseek_v3",
            "blk.0.attn_v_b.weight",
            None,
            ValueError,
            "lacks the tensor blk.0.attn_v_b",
        ),
        ("qwen3_5", "blk.0.ssm_a", np.ones(6, np.float32), ValueError, "blk.0.ssm_a"),
    ],
)
def test_a_tensor_is_used_or_refused(name, tensor, values, kind, message, tmp_path):
    refused(kind, message, edited(name, tmp_path, {}, {tensor: values}))


def test_a_scale_that_is_not_a_number(tmp_path):
    path, _ = quantized("mistral", tmp_path, [Type.Q4_0])
    with path.open("r+b") as file:
        file.seek(read_header(path).entries[QUERY].offset)
        file.write(b"\xff\xff")
    refused(ValueError, f"is damaged in tensor {QUERY}", path)


def test_sizes_that_only_together_are_too_large(tmp_path):
    for keys, what in (
        ({"llama.expert_count": 2048}, "65,536 experts"),
        ({"llama.attention.head_count": 512, "llama.embedding_length": 2**20}, "4,194,304 rows"),
    ):
        keys |= {"llama.block_count": 512, "llama.rope.dimension_count": None}
        keys |= {"llama.attention.key_length": None, "llama.attention.value_length": None}
        refused(UNSUPPORTED, f"more than {what}", edited("mixtral", tmp_path, keys))


def test_notes_are_passed_over(tmp_path):
    notes = {"quantize.imatrix.file": "a", "general.tags": ["b"], "someone.converted_on": "c"}
    assert opened(edited("llama", tmp_path, notes))


def test_a_text_model_that_describes_its_vision_tower(tmp_path):
    keys = {"llama.vision.block_count": 27, "llama.mm.tokens_per_image": 256}
    assert opened(edited("llama", tmp_path, keys))
    tower = {"v.blk.0.attn_q.bias": np.ones(8, np.float32)}
    refused(UNSUPPORTED, "v.blk.0.attn_q.bias", edited("llama", tmp_path, keys, tower))


def damaged(data, rng):
    """With a few bytes of its header changed, as counts and lengths would be, or cut off."""
    data, end = bytearray(data), data.rindex(b".weight") + 40
    for _ in range(rng.randint(1, 3)):
        number = rng.choice([0, 1, 9, 255, 2**15, 2**31 - 1, 2**32 - 1, 2**63, 2**64 - 1])
        new = rng.choice([rng.randbytes(1), number.to_bytes(8, "little")[: rng.choice([4, 8])]])
        data[(at := rng.randrange(end)) : at + len(new)] = new
    return data[: rng.randrange(len(data))] if rng.random() < 0.1 else data


ODD = 0, 1, 2, 3, 7, 511, 2048, 2**20, 2**31, -1, 0.5, 1e30, float("inf"), True, "a", [0, 1], ["a"]


OPTIONAL = (
    *("rope.scaling.factor", "rope.scaling.attn_factor", "rope.dimension_count"),
    *("nextn_predict_layers", "attention.sliding_window", "expert_count"),
)


def with_odd_values(name, path, rng):
    metadata, tensors = contents(name)
    keys = [key for key in metadata if not key.startswith("general.") or "sampling" in key]
    keys += (f"{metadata['general.architecture']}.{key}" for key in OPTIONAL)
    metadata |= {key: rng.choice([None, *ODD]) for key in rng.sample(keys, rng.randint(1, 2))}
    if rng.random() < 0.3:
        tensor = tensors[key := rng.choice([*tensors])]
        tensors[key] = rng.choice([None, tensor.T, tensor[:1], tensor[None], tensor.ravel()])
    return write(path, metadata, tensors)


@pytest.mark.parametrize("rounds", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_fuzzing(rounds, tmp_path):
    rng, path, outcomes = random.Random(rounds), tmp_path / "model.gguf", []
    assert opened(FILES / "byte-level.gguf")  # so that imports are not counted
    for name in [*MODELS, *TALKING, *TALKING] * rounds:
        path.write_bytes(damaged((FILES / f"{name}.gguf").read_bytes(), rng))
        for _ in range(2):
            tracemalloc.start()
            try:
                outcomes.append(opened(path))
                assert tracemalloc.get_traced_memory()[1] < MOST_MEMORY
            finally:
                tracemalloc.stop()
            with_odd_values(name, path, rng)
    assert 0 < sum(outcomes) < len(outcomes) / 2
