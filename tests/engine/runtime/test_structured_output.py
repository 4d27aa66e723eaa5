"""Constrained replies from tiny random models, which follow a constraint only when made to."""

import json
import re

import jsonschema
import pytest
import tiny_tokenizers
from tiny_models import EOS, TIERS, assert_idle, byte_fallback_tokenizer, copy, generate, random_ids

import verikern as vk
from verikern.engine.text import matcher
from verikern.registry.threads import forced_threads

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "naïve": {"type": "boolean"},
        "tags": {"type": "array", "items": {"enum": ["a b", 2, None]}, "maxItems": 3},
    },
    "required": ["name", "naïve", "tags"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=["byte level", "byte fallback"])
def llm(request, tiny, tmp_path_factory):
    folder = tiny("dense")
    if request.param == "byte fallback":
        folder = copy(folder, tmp_path_factory.mktemp("fallback"))
        byte_fallback_tokenizer().save_pretrained(folder)
    return vk.LLM(folder)


def replies(llm, constraint, **params):
    params = {"temperature": 1, "seed": 0, "n": 6, "max_tokens": 400} | params
    structured = vk.StructuredOutputsParams(**constraint)
    [output] = generate(llm, ["b"], structured_outputs=structured, **params)
    assert_idle(llm)
    return output.outputs


def test_replies_fit_a_schema(llm):
    outputs = replies(llm, {"json": SCHEMA})
    for output in outputs:
        jsonschema.validate(json.loads(output.text), SCHEMA)
        assert output.finish_reason == "stop"
    assert len({output.text for output in outputs}) > 1


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{2,4}/[a-c] é"}, r"[0-9]{2,4}/[a-c] é"),
        ({"choice": [" a", 'say "</s>"', "x.y\n", "😀"]}, r' a|say "</s>"|x\.y\n|😀'),
        ({"grammar": 'start: "(" start ")" | N\nN: /[0-9]/'}, r"\(*[0-9]\)*"),
        ({"grammar": 'root ::= word " b"\nword ::= [a-c]{2}'}, "[a-c]{2} b"),
    ],
)
def test_replies_fit_each_kind_of_constraint(llm, constraint, pattern):
    for output in replies(llm, constraint):
        assert re.fullmatch(pattern, output.text)
        assert output.finish_reason == "stop"


@pytest.mark.parametrize("kind", tiny_tokenizers.KINDS)
def test_the_text_is_what_the_grammar_saw_whatever_the_tokenizer(tiny, tmp_path, kind):
    """SentencePiece's decoders drop the space that starts a text, such as a chat's answer."""
    folder = tiny_tokenizers.save(tiny_tokenizers.KINDS[kind](), copy(tiny("dense"), tmp_path))
    params = vk.SamplingParams(n=4, seed=0, structured_outputs={"regex": " the [a-e]{3} t"})
    [output] = vk.LLM(folder).chat([{"role": "user", "content": "a"}], params, use_tqdm=False)
    assert all(re.fullmatch(" the [a-e]{3} t", each.text) for each in output.outputs)


@pytest.mark.parametrize("params", [{}, {"min_tokens": 50}, {"ignore_eos": True}], ids=str)
def test_a_reply_ends_when_nothing_can_follow(llm, params):
    for constraint, text in ({"regex": "7{3}"}, "777"), ({"json": {"const": 7}}, "7"):
        [output] = replies(llm, constraint, n=1, **params)
        assert (output.text, len(output.token_ids)) == (text, len(text))
        assert (output.finish_reason, output.stop_reason) == ("stop", None)


@pytest.mark.parametrize(
    ("params", "length", "reason"),
    [
        ({"logit_bias": {EOS: 100}}, 2, "stop"),
        ({"logit_bias": {EOS: 100}, "min_tokens": 5}, 5, "stop"),
        ({"logit_bias": {EOS: 100}, "ignore_eos": True}, 9, "length"),
        ({"logit_bias": {0: 100}, "stop_token_ids": [0]}, 2, "stop"),
        ({"logit_bias": {0: 100, EOS: -100}}, 9, "length"),
        ({"stop": "7"}, 0, "stop"),
        ({"allowed_token_ids": [EOS]}, 0, "error"),
    ],
    ids=str,
)
def test_where_the_grammar_may_end_the_other_parameters_decide(llm, params, length, reason):
    [output] = replies(llm, {"regex": "7{2,}"}, n=1, max_tokens=9, **params)
    assert (output.text, output.finish_reason) == ("7" * length, reason)


def test_a_banned_word_leaves_the_other_choices(llm):
    assert {o.text for o in replies(llm, {"choice": ["7", "8"]}, bad_words=["7"])} == {"8"}


def test_only_processed_logprobs_see_the_mask(llm):
    [free] = generate(llm, ["b"], max_tokens=1, logprobs=-1)[0].outputs
    options = {"n": 1, "logprobs": -1}
    [raw] = replies(llm, {"regex": "[78]"}, **options)
    [processed] = replies(llm, {"regex": "[78]"}, logprobs_mode="processed_logprobs", **options)
    assert raw.logprobs == free.logprobs
    assert {entry.decoded_token for entry in processed.logprobs[0].values()} == {"7", "8"}


def test_a_grammar_that_fails_ends_only_its_own_reply(llm, monkeypatch, caplog):
    monkeypatch.setattr(matcher, "MASK_SECONDS", -1)
    params = [vk.SamplingParams(seed=0, structured_outputs=s) for s in ({"regex": "a+"}, None)]
    failed, free = (o.outputs[0] for o in llm.generate(["b", "b"], params, use_tqdm=False))
    assert (failed.finish_reason, "seconds for one token" in caplog.text) == ("error", True)
    assert free == llm.generate("b", params[1], use_tqdm=False)[0].outputs[0]


def test_a_model_without_a_tokenizer_refuses_a_constraint(tiny, tmp_path):
    llm = vk.LLM(copy(tiny("dense"), tmp_path, without=["tokenizer*"]))
    with pytest.raises(ValueError, match="cannot work with text"):
        generate(llm, [[5]], structured_outputs={"regex": "a"})


PROMPTS = [{"prompt_token_ids": random_ids(40 + i, seed=i // 2)} for i in range(4)]
MIXED = [
    vk.SamplingParams(n=2, seed=3, max_tokens=60, ignore_eos=True, logprobs=2, structured_outputs=s)
    for s in ({"json": SCHEMA}, None, {"regex": "[a-z ]+"}, {"json": SCHEMA})
]


def mixed(llm):
    return [output.outputs for output in llm.generate(PROMPTS, MIXED, use_tqdm=False)]


@pytest.mark.parametrize("tier", TIERS)
def test_constrained_replies_keep_the_invariance_contract(tiny, tier):
    llm = vk.LLM(tiny("dense"), backend=tier, max_model_len=128, enable_prefix_caching=False)
    with forced_threads(1):
        pairs = zip(PROMPTS, MIXED, strict=True)
        alone = [llm.generate(*pair, use_tqdm=False)[0].outputs for pair in pairs]
    kv = llm._engine.plan.cache
    cramped = vk.LLM(
        tiny("dense"),
        backend=tier,
        max_model_len=128,
        max_num_batched_tokens=33,
        kv_cache_memory_bytes=(kv.blocks_for(128, 33) + 2) * kv.block_bytes,
    )
    with forced_threads(2):
        assert mixed(cramped) == alone
    assert cramped._engine.scheduler.preemptions


@pytest.mark.slow
def test_two_ranks_give_the_replies_of_one(tiny):
    options = {"backend": "reference", "dtype": "float32"}
    one, two = (vk.LLM(tiny("dense"), tensor_parallel_size=size, **options) for size in (1, 2))
    texts = [[each.text for outputs in mixed(llm) for each in outputs] for llm in (one, two)]
    assert texts[0] == texts[1]
