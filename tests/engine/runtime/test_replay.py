import pytest
from tiny_models import random_ids

import verikern as vk
from verikern.accelerated.cpu.call import Call


@pytest.mark.parametrize(
    "kind",
    [
        "moe",
        "gpt_oss",
        "shared",
        "partial",
        "conv_moe",
        "sandwich",
        "growing",
        "delta_moe",
        "mamba",
        "latent",
        "side_by_side",
        "ungated",
    ],
)
def test_a_decode_step_is_three_native_calls_and_its_lookups(tiny, kind, monkeypatch):
    llm, calls, call = vk.LLM(tiny(kind)), [], Call.__call__
    stream = llm.stream({"prompt_token_ids": random_ids(5)}, vk.SamplingParams(ignore_eos=True))
    llm._engine.add([stream._request])
    llm._engine.step()
    monkeypatch.setattr(Call, "__call__", lambda self: calls.append(self) or call(self))
    assert llm._engine.step() == 1
    # A tied embedding is looked up in the head's kernel, and Gemma 4's logits get a softcap.
    assert len(calls) == 3 + llm._engine.decoder.vocabulary.tied + (kind == "side_by_side")
