"""Prompts, chat templates and sampling parameters, through `LLM`."""

import codecs
import json
import math

import pytest
import torch
from tiny_models import (
    BOS,
    EOS,
    assert_idle,
    byte_fallback_tokenizer,
    copy,
    edit_tensors,
    generate,
    random_ids,
)

import verikern as vk
from verikern.bench.quality import logits

PROMPT = random_ids(40)
HELLO = [{"role": "user", "content": "hello"}]
SHORT = vk.SamplingParams(temperature=0, max_tokens=4)


@pytest.fixture(scope="module")
def llm(tiny):
    return vk.LLM(tiny("dense"))


def one(llm, prompt=PROMPT, **params):
    return generate(llm, [prompt], **params)[0].outputs[0]


@pytest.fixture
def say(llm, monkeypatch):
    """Makes the model prefer these tokens in turn. Returns the completion, and its stream."""
    runner = llm._engine.runner
    real = runner.logits

    def run(tokens, **params):
        ids = llm.get_tokenizer().convert_tokens_to_ids(tokens)
        script, params = [], {"temperature": 0, "max_tokens": len(ids)} | params

        def scripted(rows):
            result = real(rows)
            result[0, script.pop(0)] = 100
            return result

        monkeypatch.setattr(runner, "logits", scripted)
        script[:] = ids
        completion = one(llm, "b", **params)
        script[:] = ids
        pieces = list(llm.stream("b", vk.SamplingParams(**params)))
        assert "".join(pieces) == completion.text
        assert_idle(llm)
        return completion

    return run


@pytest.mark.parametrize(
    ("tokens", "params", "expected"),
    [
        (["xa", "b", "cy", "z"], {"stop": "abc"}, ("x", 3, "stop", "abc")),
        (["xa", "b"], {"stop": "abc"}, ("xab", 2, "length", None)),
        (["xa", "b", "</s>", "z"], {"stop": "abc"}, ("xab", 3, "stop", None)),
        (
            ["xa", "b", "cy"],
            {"stop": "abc", "include_stop_str_in_output": True},
            ("xabc", 3, "stop", "abc"),
        ),
        (["xa", "b", "cy"], {"stop": ["y", "bc"]}, ("xa", 3, "stop", "bc")),
        (["x", "y"], {"stop": "bx"}, ("xy", 2, "length", None)),
        (["x", "y", "z", "x", "y"], {"stop": "x", "min_tokens": 3}, ("xyz", 4, "stop", "x")),
        (["x", "x", "x"], {"stop": "x", "min_tokens": 1}, ("x", 2, "stop", "x")),
        (["x", "<s>", "y"], {"stop": "<s>"}, ("x", 2, "stop", "<s>")),
        (["x", "<s>", "y"], {"stop": "s"}, ("xy", 3, "length", None)),
        (["x", "</s>", "y"], {"ignore_eos": True}, ("xy", 3, "length", None)),
        (["x", "<s>", "y"], {"skip_special_tokens": False}, ("x<s>y", 3, "length", None)),
        (["x", "<s>", "y"], {"stop_token_ids": [BOS]}, ("x", 2, "stop", BOS)),
        (["x", "y"], {"detokenize": False}, ("", 2, "length", None)),
        (["að", "Ł", "ĺ", "ĢĠ"], {}, ("a😀 ", 4, "length", None)),
        (["að", "Ł", "ĺ", "ĢĠ", "z"], {"stop": "😀"}, ("a", 4, "stop", "😀")),
    ],
)
def test_how_a_completion_ends(say, tokens, params, expected):
    result = say(tokens, **params)
    assert (
        result.text,
        len(result.token_ids),
        result.finish_reason,
        result.stop_reason,
    ) == expected


@pytest.mark.parametrize("end", [EOS, 77])
def test_min_tokens_holds_off_the_end_of_text_and_stop_ids(llm, end):
    result = one(llm, logit_bias={end: 100}, stop_token_ids=[77], min_tokens=5)
    assert result.token_ids.index(end) == 5 == len(result.token_ids) - 1


def test_min_tokens_holds_off_the_end_of_text_even_if_that_is_ignored(llm):
    result = one(llm, logit_bias={EOS: 100}, min_tokens=3, max_tokens=5, ignore_eos=True)
    assert [token == EOS for token in result.token_ids] == [False] * 3 + [True] * 2


def test_bad_words_are_banned_bare_and_after_a_space(llm, say):
    assert say(["x", "y", "z"], bad_words=["yz"]).text[:2] == "xy"
    for tokens in (["x", "b", "z"], ["x", "Ġb", "z"]):
        assert say(tokens).text.endswith("bz")
        assert not say(tokens, bad_words=["bz"]).text.endswith("bz")


def test_penalties_follow_the_prompt_and_the_output(llm):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": -0.4, "presence_penalty": 0.7}
    tokens = one(llm, max_tokens=40, ignore_eos=True, **penalties).token_ids
    assert tokens != one(llm, max_tokens=40, ignore_eos=True).token_ids
    rows = logits(llm._engine, PROMPT + tokens[:-1], first=len(PROMPT) - 1)
    for step, row in enumerate(rows):
        seen = list({*PROMPT, *tokens[:step]})
        row[seen] = torch.where(row[seen] > 0, row[seen] / 1.3, row[seen] * 1.3)
        counts = torch.tensor(tokens[:step], dtype=torch.int64).bincount(minlength=len(row))
        assert (row + 0.4 * counts - 0.7 * (counts > 0)).argmax() == tokens[step]


def test_logprobs_are_those_of_the_logits(llm):
    (result,) = generate(llm, [PROMPT], logprobs=2, prompt_logprobs=2, max_tokens=5)
    (completion,) = result.outputs
    tokens = PROMPT + completion.token_ids
    rows = logits(llm._engine, tokens[:-1]).log_softmax(-1)
    entries = result.prompt_logprobs[1:] + completion.logprobs
    for row, token, entry in zip(rows, tokens[1:], entries, strict=True):
        assert set(entry) == {token, *row.topk(2).indices.tolist()}
        assert entry[token].logprob == pytest.approx(row[token].item(), abs=1e-5)
        assert entry[token].rank == 1 + (row > row[token]).sum()
        assert entry[token].decoded_token == llm.get_tokenizer().decode([token])
    chosen = zip(completion.logprobs, completion.token_ids, strict=True)
    assert completion.cumulative_logprob == pytest.approx(sum(e[t].logprob for e, t in chosen))


def test_n_completions_differ_and_follow_their_seed(llm):
    def draw(**params):
        (result,) = generate(llm, [PROMPT], temperature=1, ignore_eos=True, **params)
        assert [c.index for c in result.outputs] == list(range(params["n"]))
        return [tuple(c.token_ids) for c in result.outputs]

    three = draw(n=3, seed=1)
    assert len({*three, *draw(n=3, seed=2)}) == 6
    assert draw(n=3, seed=1, prompt_logprobs=0) == three
    assert draw(n=1, seed=1) == three[:1]
    torch.manual_seed(0)
    unseeded = draw(n=2)
    assert draw(n=2) != unseeded
    torch.manual_seed(0)
    assert draw(n=2) == unseeded


def test_each_prompt_has_its_own_params_and_place(llm):
    params = [vk.SamplingParams(max_tokens=n, ignore_eos=True) for n in (9, 1, 4)]
    results = llm.generate(["a", {"prompt": "b"}, {"prompt_token_ids": [9]}], params, False)
    assert [(r.prompt, len(r.outputs[0].token_ids)) for r in results] == [
        ("a", 9),
        ("b", 1),
        (None, 4),
    ]
    assert llm.generate([], use_tqdm=False) == []


def test_a_nan_row_fails_only_its_own_request(tiny, tmp_path, llm):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][0] = math.nan

    poisoned = vk.LLM(edit_tensors(copy(tiny("dense"), tmp_path), poison))
    expected = one(llm, logprobs=1)
    for _ in range(2):  # the second time, in pages that hold NaN
        bad, good = generate(poisoned, [[0] * 70, PROMPT], logprobs=1, prompt_logprobs=1)
        assert (bad.outputs[0].finish_reason, bad.outputs[0].token_ids) == ("error", [])
        assert good.outputs == [expected]
    assert_idle(poisoned)


def test_nan_in_a_router_fails_only_its_own_request(tiny, tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][0] = math.nan

    poisoned = vk.LLM(edit_tensors(copy(tiny("moe"), tmp_path), poison), kv_cache_dtype="fp8")
    bad, good = generate(poisoned, [[5, 0, 5], PROMPT], logprobs=1)
    assert bad.outputs[0].finish_reason == "error"
    assert good.outputs == [one(poisoned, logprobs=1)]


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_a_prompt_has_one_bos_with_or_without_the_template(tiny, tmp_path, byte_fallback):
    folder = copy(tiny("dense"), tmp_path)
    if byte_fallback:
        byte_fallback_tokenizer().save_pretrained(folder)
    llm = vk.LLM(folder)
    chatted, plain = llm.chat(HELLO, SHORT, False)[0], llm.generate("hello", SHORT, False)[0]
    assert chatted.prompt == "<s>[user]hello\n[assistant]"
    for ids in (chatted.prompt_token_ids, plain.prompt_token_ids):
        assert ids[0] == BOS and ids.count(BOS) == 1


def test_chat_takes_several_conversations_text_parts_and_template_variables(llm):
    parts = [{"role": "user", "content": [{"type": "text", "text": t} for t in "ab"]}]
    variables = {"add_generation_prompt": False}
    results = llm.chat([HELLO, parts], SHORT, False, chat_template_kwargs=variables)
    assert [result.prompt for result in results] == ["<s>[user]hello\n", "<s>[user]a\nb\n"]


def test_generation_config_adds_ends_of_text(tiny, tmp_path):
    folder = copy(tiny("dense"), tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [50, 51]}))
    llm = vk.LLM(folder)
    for end in (EOS, 50, 51):
        assert one(llm, logit_bias={end: 100}).token_ids == [end]


def test_files_saved_with_a_bom_and_crlf_give_the_same_answer(tiny, tmp_path, llm):
    folder = copy(tiny("dense"), tmp_path)
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    (actual,), (expected,) = (each.chat(HELLO, SHORT, False) for each in (vk.LLM(folder), llm))
    assert (actual.prompt, actual.outputs) == (expected.prompt, expected.outputs)


def test_a_model_without_a_tokenizer_works_in_ids(tiny, tmp_path, llm):
    bare = vk.LLM(copy(tiny("dense"), tmp_path, without=["tokenizer*"]))
    assert one(bare).token_ids == one(llm).token_ids
    for prompt, params in [("text", {}), (PROMPT, {"stop": "x"}), (PROMPT, {"bad_words": ["x"]})]:
        with pytest.raises(ValueError, match=r"tokenizer\.json is missing"):
            one(bare, prompt, **params)


def test_each_llm_counts_its_requests_from_zero(tiny):
    llm = vk.LLM(tiny("dense"))
    outputs = [*llm.generate(["a", "b"], SHORT), *llm.chat(HELLO, SHORT)]
    assert [output.request_id for output in outputs] == ["0", "1", "2"]
    assert llm.stream("a").output.request_id == "3"
