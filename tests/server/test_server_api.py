"""The routes, through the real `openai` client, against the same model offline."""

import math

import openai
import pytest
from served import CHAT, HELLO, MODEL, serve
from tiny_models import BOS, EOS, byte_fallback_tokenizer, copy, generate, random_ids

import verikern as vk

# The client marks its completions route so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

LETTERS = list(range(67, 93))


@pytest.fixture(scope="module")
def http(tiny):
    with serve(tiny("moe")) as client:
        yield client


@pytest.fixture(scope="module")
def client(http):
    direct = openai.DefaultHttpxClient(trust_env=False)
    url = f"{http.server.url}/v1"
    with openai.OpenAI(base_url=url, api_key="-", max_retries=0, http_client=direct) as client:
        yield client


@pytest.fixture(scope="module")
def llm(tiny):
    return vk.LLM(tiny("moe"))


def test_models(client):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == (MODEL, 512)
    assert client.models.retrieve(MODEL) == model
    with pytest.raises(openai.NotFoundError) as refusal:
        client.completions.create(model="other", prompt="a")
    assert refusal.value.code == "model_not_found"


@pytest.mark.parametrize("prompts", [["one", "two é"], [random_ids(40), random_ids(3, seed=1)]])
def test_a_batch_with_n_is_what_the_llm_gives(client, llm, prompts):
    params = {"n": 3, "seed": 5, "temperature": 0.8, "top_p": 0.9, "max_tokens": 9}
    reply = client.completions.create(model=MODEL, prompt=prompts, **params)
    results = generate(llm, prompts, **params)
    expected = [output for result in results for output in result.outputs]
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (index, output.text, output.finish_reason) for index, output in enumerate(expected)
    ]
    prompt = sum(len(result.prompt_token_ids) for result in results)
    generated = sum(len(output.token_ids) for output in expected)
    usage = reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens
    assert usage == (prompt, generated, prompt + generated)


@pytest.mark.parametrize(
    "field",
    [
        {"top_k": 2},
        {"min_p": 0.7},
        {"repetition_penalty": 50.0},
        {"presence_penalty": -2.0},
        {"frequency_penalty": -2.0},
        {"logit_bias": {70: 100.0}},
        {"allowed_token_ids": LETTERS},
        {"allowed_token_ids": [67, 68], "bad_words": ["a"]},
        {"allowed_token_ids": [67], "stop_token_ids": [67], "include_stop_str_in_output": True},
        {"logit_bias": {EOS: 100.0}, "min_tokens": 5},
        {"logit_bias": {EOS: 100.0}, "ignore_eos": True, "skip_special_tokens": False},
    ],
    ids=lambda field: "-".join(field),
)
def test_each_sampling_field_reaches_the_sampler(http, llm, field):
    params = {"seed": 1, "temperature": 1, "max_tokens": 60}
    (choice,) = http.answer(prompt="a", return_token_ids=True, **params, **field)["choices"]
    expected, plain = (generate(llm, ["a"], **params, **f)[0].outputs[0] for f in (field, {}))
    assert expected.token_ids != plain.token_ids
    assert (choice["token_ids"], choice["text"]) == (expected.token_ids, expected.text)
    assert choice["stop_reason"] == expected.stop_reason


def test_chat_whole_and_streamed(client, llm):
    params = {"n": 2, "seed": 2, "max_tokens": 30}
    (result,) = llm.chat(HELLO, vk.SamplingParams(logprobs=3, **params), use_tqdm=False)
    asked = {"model": MODEL, "messages": HELLO, "logprobs": True, "top_logprobs": 3, **params}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot
    for reply in (whole, streamed):
        assert reply.usage.prompt_tokens == len(result.prompt_token_ids)
        assert reply.usage.completion_tokens == sum(len(o.token_ids) for o in result.outputs)
        for choice, output in zip(reply.choices, result.outputs, strict=True):
            assert (choice.message.role, choice.message.content) == ("assistant", output.text)
            assert choice.finish_reason == output.finish_reason
            steps = zip(choice.logprobs.content, output.token_ids, output.logprobs, strict=True)
            for got, token, entry in steps:
                assert got.logprob == entry[token].logprob
                best = sorted((value.logprob for value in entry.values()), reverse=True)[:3]
                assert [top.logprob for top in got.top_logprobs] == best


def test_chat_has_no_default_limit_and_takes_its_own_answer_back(client, http):
    asked = {"model": MODEL, "extra_body": {"ignore_eos": True}}
    first = client.chat.completions.create(
        messages=[{"role": "user", "content": "a" * 470}], **asked
    )
    assert (first.usage.total_tokens, first.choices[0].finish_reason) == (512, "length")
    parts = [{"type": "text", "text": "hi"}]
    answer = first.choices[0].message.model_dump() | {"content": "x"}
    messages = [{"role": "developer", "content": parts}, answer]
    for options, text in (
        ({}, "<s>[system]hi\n[assistant]x\n[assistant]"),
        ({"continue_final_message": True}, "<s>[system]hi\n[assistant]x"),
        ({"chat_template_kwargs": {"bos_token": "?"}}, "?[system]hi\n[assistant]x\n[assistant]"),
    ):
        reply = http.answer(
            CHAT, messages=messages, max_completion_tokens=1, return_token_ids=True, **options
        )
        tokenizer = http.engine.prompts.tokenizer
        assert tokenizer.for_transformers.decode(reply["prompt_token_ids"]) == text
        assert reply["usage"]["completion_tokens"] == 1


def test_a_stream_joins_to_the_whole_answer(client):
    asked = {"model": MODEL, "prompt": ["é one", "two"], "n": 2, "seed": 3, "max_tokens": 40}
    asked |= {"echo": True, "logprobs": 2, "stop": "ab", "temperature": 9}
    asked["extra_body"] = {"allowed_token_ids": [67, 68, 69, 130, 105]}  # with the halves of "é"
    whole = client.completions.create(**asked)
    *chunks, last = client.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    assert "ab" in {choice.stop_reason for choice in whole.choices}, [c.text for c in whole.choices]
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.text for c in own) == choice.text
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for name, values in choice.logprobs:
            assert [value for c in own for value in getattr(c.logprobs, name)] == values


def test_echo_scores_the_prompt(client, http, llm):
    prompt, params = "xa é b" * 9, {"max_tokens": 4, "temperature": 0, "logprobs": 1}
    (result,) = generate(llm, [prompt], prompt_logprobs=1, allowed_token_ids=LETTERS, **params)
    ids, (output,) = result.prompt_token_ids, result.outputs
    expected = [
        entry and entry[t].logprob for t, entry in zip(ids, result.prompt_logprobs, strict=True)
    ]
    asked = {"model": MODEL, "echo": True, "extra_body": {"allowed_token_ids": LETTERS}, **params}
    (choice,) = client.completions.create(prompt=prompt, **asked).choices
    scores = choice.logprobs
    assert choice.text == prompt + output.text
    assert scores.token_logprobs[:-4] == expected and scores.top_logprobs[0] is None
    assert scores.tokens[:6] == ["<s>", "xa", " ", r"bytes:\xc3", r"bytes:\xa9", " b"]
    assert scores.text_offset[:6] == [0, 0, 2, 3, 3, 4]
    assert [choice.text[offset] for offset in scores.text_offset[-4:]] == scores.tokens[-4:]

    only = client.completions.create(prompt=ids, **asked | {"max_tokens": 0})
    assert (only.choices[0].text, only.usage.completion_tokens) == ("<s>" + prompt, 0)
    assert only.choices[0].logprobs.token_logprobs == expected

    entries = http.answer(prompt=ids, prompt_logprobs=0)["choices"][0]["prompt_logprobs"]
    assert [e and e[str(t)]["logprob"] for t, e in zip(ids, entries, strict=True)] == expected


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_top_k_1_with_logprobs_5_is_strict_json(http, mode):
    asked = {"top_k": 1, "max_tokens": 3, "ignore_eos": True, "logprobs_mode": mode}
    count = 5 if mode == "raw_logprobs" else 1
    tops = http.answer(prompt="a", logprobs=5, **asked)["choices"][0]["logprobs"]["top_logprobs"]
    assert list(map(len, tops)) == [count] * 3
    _, *chunks = http.events(CHAT, messages=HELLO, logprobs=True, top_logprobs=5, **asked)
    steps = [step for chunk in chunks for step in chunk["choices"][0]["logprobs"]["content"]]
    assert [len(step["top_logprobs"]) for step in steps] == [count] * 3


def test_an_impossible_prompt_token_is_strict_json(tiny):
    with serve(tiny("dense")) as http:
        logits = http.engine.runner.logits
        http.engine.runner.logits = lambda rows: logits(rows).index_fill_(
            1, logits(rows).new_tensor([7]).long(), -math.inf
        )
        (choice,) = http.answer(prompt=[BOS, 7], echo=True, logprobs=0, prompt_logprobs=0)[
            "choices"
        ]
    assert choice["logprobs"]["token_logprobs"][1] == -9999
    assert choice["prompt_logprobs"][1]["7"]["logprob"] == -9999


def test_token_bytes_join_to_the_text(http, tiny, tmp_path):
    text = "xa a😀 b\n\u00ad\x7f"
    folder = copy(tiny("dense"), tmp_path, without=["tokenizer*"])
    byte_fallback_tokenizer().save_pretrained(folder)
    fallback = vk.LLM(folder)._engine.prompts.tokenizer
    for tokenizer, added in ((http.engine.prompts.tokenizer, ""), (fallback, " ")):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == added + text


def test_usage_counts_cached_tokens(http):
    replies = [http.answer(prompt=random_ids(70, seed=9), max_tokens=1) for _ in range(2)]
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [0, 64]


def test_a_model_without_a_tokenizer_takes_token_ids(tiny, tmp_path):
    with serve(copy(tiny("dense"), tmp_path, without=["tokenizer*"])) as http:
        (choice,) = http.answer(prompt=[5], max_tokens=1, echo=True, logprobs=2)["choices"]
        assert (choice["text"], choice["logprobs"]["tokens"][0]) == ("", "token_id:5")
        assert len(choice["logprobs"]["top_logprobs"][1]) >= 2
        assert http.post(CHAT, json={"messages": HELLO}).status_code == 400
