"""Kept sets and their probabilities, against transformers' logits processors."""

import pytest
import torch
from transformers.generation import logits_process as hf

from verikern.reference.sampling.sample_row import SampleRow
from verikern.reference.sampling.sampling_params import SamplingParams

VOCAB_SIZE = 700
PROMPT, OUTPUT = [5, 140, 699], [9, 300, 9]
EOS, BAD_WORDS = 12, [[40], [300, 9, 41], [9, 42], [5, 43]]

CASES = {
    "temperature": ({"temperature": 0.6}, [hf.TemperatureLogitsWarper(0.6)]),
    "top_k": ({"top_k": 37}, [hf.TopKLogitsWarper(37)]),
    "top_p": ({"top_p": 0.8}, [hf.TopPLogitsWarper(0.8)]),
    "min_p": ({"min_p": 0.03}, [hf.MinPLogitsWarper(0.03)]),
    "bad_words": ({"bad_words": ["tokenized below"]}, [hf.NoBadWordsLogitsProcessor(BAD_WORDS)]),
    "min_tokens": ({"min_tokens": 4}, [hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 4, EOS)]),
    "allowed": (
        {"allowed_token_ids": [0, 1, 650]},
        [hf.PrefixConstrainedLogitsProcessor(lambda *_: [0, 1, 650], 1)],
    ),
    "in order": (
        {
            "logit_bias": {9: 6.0, 140: 3.0},
            "repetition_penalty": 1.4,
            "temperature": 1.5,
            "min_p": 0.01,
            "top_k": 90,
            "top_p": 0.9,
        },
        [
            hf.SequenceBiasLogitsProcessor({(9,): 6.0, (140,): 3.0}),
            hf.RepetitionPenaltyLogitsProcessor(1.4),
            hf.TemperatureLogitsWarper(1.5),
            hf.MinPLogitsWarper(0.01),
            hf.TopKLogitsWarper(90),
            hf.TopPLogitsWarper(0.9),
        ],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_processed_logprobs_match(costly_backend, case):
    settings, processors = CASES[case]
    logits = torch.randn(2, VOCAB_SIZE, generator=torch.Generator().manual_seed(1))
    logits[1] *= 4
    params = SamplingParams(seed=0, logprobs=-1, logprobs_mode="processed_logprobs", **settings)
    words = BAD_WORDS if params.bad_words else ()
    row = SampleRow(params, VOCAB_SIZE, PROMPT, eos_token_ids=[EOS], bad_word_ids=words)
    for token in OUTPUT:
        row.append(token)
    history = torch.tensor([PROMPT + OUTPUT] * 2)
    expected = hf.LogitsProcessorList(processors)(history, logits.double()).log_softmax(1)
    for report, theirs in zip(
        costly_backend.run(logits, [row, row]).logprobs, expected, strict=True
    ):
        kept = {token: x for token, x in enumerate(theirs.tolist()) if x > -torch.inf}
        assert {t: entry.logprob for t, entry in report.items()} == pytest.approx(kept, abs=1e-5)
