"""Real checkpoints from the Hub, beside transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import verikern as vk
from verikern.bench import quality

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def transformers_predictions(name, dtype, windows):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    with torch.no_grad():
        return [
            model(torch.tensor([w[:-1]]), logits_to_keep=len(w) // 2).logits[0].float()
            for w in windows
        ]


@pytest.mark.parametrize(
    ("name", "count", "length"),
    [(SMOL, 1, 256), pytest.param(GRANITE, 2, 512, marks=pytest.mark.slow)],
)
def test_bf16_is_as_near_to_fp32_as_transformers_own_bf16(name, count, length):
    engine = vk.LLM(name, dtype="bfloat16", max_model_len=length)._engine
    assert all(s.require().invariant for s in engine.plan.selections)
    windows = [w[:length] for w in quality.windows(engine.prompts.tokenizer, quality.TEXT)[:count]]
    actual = list(quality.predictions(engine, windows))
    del engine
    exact = transformers_predictions(name, torch.float32, windows)
    rounded = transformers_predictions(name, torch.bfloat16, windows)
    ours, theirs = (quality.compare(exact, each, windows)["kl"] for each in (actual, rounded))
    print(f"{name}: mean KL from fp32 is {ours:.6f}; transformers' bf16 has {theirs:.6f}")
    assert ours <= min(theirs, 0.003)


@pytest.mark.parametrize("name", [SMOL, pytest.param(GRANITE, marks=pytest.mark.slow)])
def test_a_chat_question_is_answered(name):
    llm = vk.LLM(name, max_model_len=256)
    messages = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]
    params = vk.SamplingParams(temperature=0, max_tokens=64)
    (answer,) = llm.chat(messages, params, use_tqdm=False)[0].outputs
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"
    assert "".join(llm.stream(messages, params)) == answer.text
