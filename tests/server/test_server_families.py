"""Each of the newer families answers through the server, on C++ kernels alone."""

import pytest
from served import CHAT, HELLO, serve
from tiny_models import TIERS

import verikern as vk

KINDS = "delta delta_moe sandwich borrowing side_by_side mamba ungated grouped latent growing"


@pytest.mark.parametrize("kind", KINDS.split())
def test_a_chat_gets_the_answer_that_llm_gives(tiny, kind):
    options = {"backend": TIERS[-1], "max_model_len": 128, "max_num_seqs": 2}
    params = {"max_tokens": 8, "ignore_eos": True, "temperature": 0}
    with serve(tiny(kind), **options) as client:
        (choice,) = client.answer(CHAT, messages=HELLO, logprobs=True, **params)["choices"]
        assert {one.require().backend for one in client.engine.plan.selections} == {TIERS[-1]}
    llm = vk.LLM(tiny(kind), **options)
    (expected,) = llm.chat(HELLO, vk.SamplingParams(logprobs=0, **params), use_tqdm=False)[
        0
    ].outputs
    drawn = zip(expected.token_ids, expected.logprobs, strict=True)
    assert choice["message"]["content"] == expected.text
    logprobs = [one["logprob"] for one in choice["logprobs"]["content"]]
    assert logprobs == [each[token].logprob for token, each in drawn]
