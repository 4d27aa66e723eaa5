"""A checkpoint's tokenizer, stop tokens and sampling defaults are its own, or refused by name."""

import json
import logging
import random

import pytest
from sentencepiece import SentencePieceProcessor
from tiny_models import EOS, copy, generate
from tiny_tokenizers import END, byte_fallback, byte_level, save, sentencepiece_model

import verikern as vk

HELLO = [{"role": "user", "content": "hello"}]
ONE = vk.SamplingParams(max_tokens=1)


@pytest.fixture
def folder(tiny, tmp_path):
    return copy(tiny("dense"), tmp_path)


def write(path, **settings):
    path.write_text(json.dumps(settings))


@pytest.mark.parametrize("label", ["GPT2Tokenizer", "LlamaTokenizerFast", "CodeOfItsOwn"])
def test_tokenizer_json_is_used_whatever_class_it_is_labelled(folder, label):
    inner, text = byte_level(), "Steps:\n\n1. Mix\n\n2. Bake 12"
    ids = inner.encode(text).ids
    inner.enable_truncation(3)
    llm = vk.LLM(save(inner, folder, tokenizer_class=label))
    llm.get_tokenizer()(text, truncation=True, max_length=2)
    assert generate(llm, [text])[0].prompt_token_ids == ids == llm.get_tokenizer().encode(text)


@pytest.mark.parametrize("older", [False, True])
def test_an_end_of_text_that_only_the_settings_add(folder, older):
    inner = byte_level()
    new = inner.get_vocab_size()
    added = {} if older else {str(new): {"content": "<new>"}}
    save(inner, folder, added_tokens_decoder=added, eos_token="<new>", pad_token="<absent>")
    if older:
        write(folder / "added_tokens.json", **{"<new>": new})
    llm = vk.LLM(folder)
    (result,) = generate(llm, ["<new>"], logit_bias={new: 100})
    assert result.prompt_token_ids == result.outputs[0].token_ids == [new]
    assert len(llm.get_tokenizer()) == new + 1


LLAMA = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}


@pytest.mark.parametrize(
    "options",
    [
        LLAMA | {"remove_extra_whitespaces": False},
        LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["12", "\n\n"]},
        {"model_type": "unigram"},
    ],
)
def test_only_a_sentencepiece_model(folder, options):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    (folder / "tokenizer.model").write_bytes(model := sentencepiece_model(**options))
    llm, theirs = vk.LLM(folder), SentencePieceProcessor(model_proto=model)
    words = ["the", " cook", "ok", " ", "  ", "\n", "😀", "ﬁne", "12", "é"]
    texts = ["a" + "".join(random.Random(seed).choices(words, k=8)) for seed in range(50)]
    for result in generate(llm, [" ok", *texts], max_tokens=1):
        assert result.prompt_token_ids == theirs.encode(result.prompt, add_bos=True), result.prompt
    (folder / "tokenizer.model").write_bytes(model[:50])
    with pytest.raises(ValueError, match=r"tokenizer\.model of .* did not load"):
        vk.LLM(folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_max_length": "8192"}, "model_max_length must be a number"),
        ({"chat_template": 5}, "chat_template must be a string"),
        ({"eos_token": "<absent>"}, "not in the vocabulary"),
        ({"eos_token": 2}, "a token must be a string"),
        ({"added_tokens_decoder": {"9": {"content": END}}}, "has the id 9"),
    ],
)
def test_a_wrong_setting_is_named_with_its_file(folder, settings, cause):
    with pytest.raises(ValueError, match=rf"tokenizer_config\.json of .*{cause}"):
        vk.LLM(save(byte_level(), folder, **settings))


def test_a_template_in_utf_16_is_named(folder):
    (folder / "chat_template.jinja").write_text("{{ messages }}", encoding="utf-16")
    with pytest.raises(ValueError, match=r"chat_template\.jinja of .* is not UTF-8"):
        vk.LLM(folder)


def test_no_class_default_ends_a_text(folder):
    save(byte_level(), folder, eos_token=None, tokenizer_class="LlamaTokenizer")
    config = json.loads((folder / "config.json").read_text())
    write(folder / "config.json", **{k: v for k, v in config.items() if k != "eos_token_id"})
    write(folder / "generation_config.json", eos_token_id=50)
    llm = vk.LLM(folder)
    for token, count in ((EOS, 3), (50, 1)):
        (result,) = generate(llm, ["a"], logit_bias={token: 100}, max_tokens=3)
        assert result.outputs[0].token_ids == [token] * count


def test_sentencepieces_leading_space(folder):
    inner = byte_fallback()
    llm, spaced, bare = vk.LLM(save(inner, folder)), *map(inner.token_to_id, ("▁ok", "ok"))
    params = vk.SamplingParams(
        temperature=0,
        logit_bias={spaced: 100, bare: 50},
        max_tokens=2,
        logprobs=2,
        logprobs_mode="processed_logprobs",
    )
    (plain,) = llm.generate("b", params, False)[0].outputs
    assert [entry.decoded_token for entry in plain.logprobs[0].values()] == [" ok", "ok"]
    assert plain.text == " ok ok"
    assert llm.chat(HELLO, params, False)[0].outputs[0].text == "ok ok"


def test_a_developer_is_the_system(tiny):
    (result,) = vk.LLM(tiny("dense")).chat([{"role": "developer", "content": "a"}], ONE, False)
    assert result.prompt == "<s>[system]a\n[assistant]"


def test_the_models_sampling_defaults_apply_where_the_caller_gives_none(folder, tmp_path, caplog):
    write(folder / "generation_config.json", top_k=1, max_new_tokens=9, top_p=None)
    with caplog.at_level(logging.INFO, "verikern"):
        llm = vk.LLM(folder)
    assert "from the model: top_k=1, max_tokens=9" in caplog.text
    assert llm.get_default_sampling_params() == vk.SamplingParams(top_k=1, max_tokens=9)
    greedy = generate(llm, ["a"], max_tokens=9)[0].outputs
    assert llm.generate("a", use_tqdm=False)[0].outputs == greedy
    assert "".join(llm.stream("a")) == greedy[0].text
    write(tmp_path / "generation_config.json", do_sample=False, temperature=0.7)
    for choice, expected in (("vllm", {}), (tmp_path, {"temperature": 0})):
        defaults = vk.LLM(folder, generation_config=choice).get_default_sampling_params()
        assert defaults == vk.SamplingParams(**expected)


@pytest.mark.parametrize("settings", [{"top_p": 7}, {"eos_token_id": "2"}], ids=str)
def test_a_wrong_generation_config_is_named(folder, settings):
    write(folder / "generation_config.json", **settings)
    with pytest.raises(ValueError, match=rf"generation_config\.json of .*{next(iter(settings))}"):
        vk.LLM(folder)
