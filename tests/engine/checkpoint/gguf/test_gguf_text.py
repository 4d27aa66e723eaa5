"""The tokenizer, template, stops and sampling defaults of a GGUF file, and the commands on one."""

import json
import re
import subprocess
import sys

import pytest
import sentencepiece
from gguf_editing import contents, edited
from gguf_models import FILES, SAMPLING, TALKING
from tiny_models import byte_level_tokenizer, generate
from tiny_tokenizers import END, START

import verikern as vk
from verikern.cli.main import main
from verikern.engine.loading.model import Model
from verikern.engine.planning.options import Options

BYTE_LEVEL = FILES / "byte-level.gguf"
TEXTS = "ok book", " the cook's  took\n\n1. Mix (123 min)  ", "café 語 🦙\t!", ""
GGML = "tokenizer.ggml."


def prompts(path, **options):
    return Model(path, Options(**options)).prompts()


def with_tokens(folder, renamed, name="byte-level", **keys):
    """`renamed` gives the last tokens other spellings, and makes them control tokens."""
    metadata, _ = contents(name)
    tokens, types = metadata[f"{GGML}tokens"], metadata[f"{GGML}token_type"]
    if renamed:
        tokens[-len(renamed) :], types[-len(renamed) :] = renamed, [3] * len(renamed)
    return edited(name, folder, metadata | {GGML + key: value for key, value in keys.items()})


@pytest.mark.parametrize("text", [*TEXTS, f"a{START}b {END} c"])
def test_a_byte_level_tokenizer_is_the_one_that_was_converted(text):
    tokenizer = prompts(BYTE_LEVEL).tokenizer
    ids = tokenizer.encode(text, add_special_tokens=True)
    assert ids == TALKING["byte-level"]().encode(text).ids
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() == text


def test_a_sentencepiece_tokenizer_is_the_one_that_was_converted():
    tokenizer = prompts(FILES / "sentencepiece.gguf").tokenizer
    original = sentencepiece.SentencePieceProcessor(model_proto=TALKING["sentencepiece"]())
    for text in TEXTS:
        ids = tokenizer.encode(text, add_special_tokens=True)
        assert ids == original.encode(text, add_bos=True)
        assert tokenizer.for_transformers.decode(ids[1:]) == text


@pytest.mark.parametrize("name", TALKING)
def test_a_chat_needs_no_other_file(name):
    llm = vk.LLM(FILES / f"{name}.gguf")
    ids = llm.get_tokenizer().convert_tokens_to_ids(["<s>", START, END, "</s>"])
    (result,) = llm.chat([{"role": "user", "content": f"ok {END}"}], use_tqdm=False)
    assert [id for id in result.prompt_token_ids if id in ids] == [*ids[:3], ids[1]]
    assert llm._engine.prompts.generation.eos_token_ids == set(ids[2:])
    defaults = llm.get_default_sampling_params()
    assert {name: getattr(defaults, name) for name in SAMPLING} == SAMPLING
    choice = vk.StructuredOutputsParams(choice=["the cook"])
    assert generate(llm, ["ok"], structured_outputs=choice)[0].outputs[0].text == "the cook"


@pytest.mark.parametrize(
    ("renamed", "keys", "ends"),
    [
        (["<|user|>", "<|end|>"], {"eot_token_id": 302}, {302, 303}),
        (["<|end|>", "<|call|>", "<|return|>"], {}, {302, 303}),
    ],
)
def test_the_tokens_that_end_a_reply(renamed, keys, ends, tmp_path):
    usual = prompts(BYTE_LEVEL).generation.eos_token_ids
    assert prompts(with_tokens(tmp_path, renamed, **keys)).generation.eos_token_ids == usual | ends


def test_the_tokenizers_keys_are_honoured(tmp_path):
    def ids(text, name="byte-level", **keys):
        tokenizer = prompts(with_tokens(tmp_path, [], name, **keys)).tokenizer
        return tokenizer.encode(text, add_special_tokens=True)

    assert ids("ok", add_bos_token=True, add_eos_token=True) == [1, *ids("ok"), 2]
    assert ids("ok", add_padding_token=False, add_unknown_token=False) == ids("ok")
    assert ids("e\u0301", **{"normalizer.nfc": True}) == ids("é") != ids("e\u0301")
    assert ids(" ok", "sentencepiece", add_space_prefix=False) == ids("ok", "sentencepiece")
    first_only = ids(f"ok{END} ok", "sentencepiece", **{"metaspace.prepend_scheme": "first"})
    assert first_only == ids(f"ok{END}ok", "sentencepiece")


@pytest.mark.parametrize(
    ("renamed", "keys", "kind", "message"),
    [
        ([], {"pre": "novel"}, vk.UnsupportedError, "pre='novel' is not implemented; tokenizer="),
        ([], {"pre": None}, vk.UnsupportedError, "pre='default'"),
        ([], {"model": "bert"}, vk.UnsupportedError, "model='bert'"),
        ([], {"normalizer.lowercase": True}, vk.UnsupportedError, "lowercase=True"),
        ([], {"novel": 1}, vk.UnsupportedError, "tokenizer.ggml.novel=1"),
        ([], {"merges": ["o kk"]}, ValueError, "merges has 'o kk'"),
        ([], {"token_type": [1]}, ValueError, "token_type must have a number for each"),
        ([], {"eos_token_id": 304}, ValueError, "eos_token_id is 304"),
        (["k"], {}, ValueError, "has 'k' twice"),
        (["k" * 2000], {}, ValueError, "at most 1,024 characters"),
    ],
)
def test_a_tokenizer_that_cannot_be_read(renamed, keys, kind, message, tmp_path):
    with pytest.raises(kind, match=re.escape(message)):
        vk.LLM(with_tokens(tmp_path, renamed, **keys))


def test_another_tokenizer_takes_its_place(tmp_path):
    (other := byte_level_tokenizer()).save_pretrained(tmp_path / "other")
    path = with_tokens(tmp_path, [], pre="novel")
    encode = prompts(path, tokenizer=tmp_path / "other").tokenizer.encode
    assert encode("xa b", add_special_tokens=True) == other.encode("xa b")
    assert prompts(path, tokenizer=BYTE_LEVEL).tokenizer.source.name == str(BYTE_LEVEL)


def test_what_a_file_lacks_is_named(tmp_path):
    llm = vk.LLM(edited("byte-level", tmp_path, {"tokenizer.chat_template": None}))
    with pytest.raises(ValueError, match=r"tokenizer\.chat_template is missing"):
        llm.chat([{"role": "user", "content": "ok"}])
    with pytest.raises(ValueError, match=r"tokenizer\.ggml\.tokens is missing"):
        vk.LLM(FILES / "llama.gguf").generate("ok")


def test_quantize_says_that_it_takes_no_gguf(capsys, tmp_path):
    path = edited("byte-level", tmp_path, {"llama.context_length": 512})
    assert main(["quantize", str(path), "-o", str(tmp_path / "new")]) == 1
    assert "is GGUF, and only safetensors" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_the_commands(capsys):
    def output(*arguments):
        assert main([*arguments, "--model", str(BYTE_LEVEL), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert output("explain")["model_type"] == "llama"
    assert output("generate", "ok", "--max-tokens", "3")["outputs"][0]["token_ids"]


@pytest.mark.slow
def test_a_plain_prompt_imports_no_transformers():
    program = (
        f"vk.LLM({str(BYTE_LEVEL)!r}).generate('ok'); assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", f"import sys, verikern as vk; {program}"], check=True)
