"""Validation, seeds, histories, and the reference's shortcut."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from verikern.ops.layers.sample import Sampler, sample
from verikern.reference.ops import sample as reference_op
from verikern.reference.sampling.processors import PROCESSORS, process
from verikern.reference.sampling.sample_row import SampleRow
from verikern.reference.sampling.sampling_params import SamplingParams

FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]

REFUSED = {
    "n": [0, 1.5, True, 10**6],
    "temperature": [-0.1, math.inf, np.float16("inf"), 10**400, "1"],
    "top_k": [-2, 2.0],
    "top_p": [0, 1.01],
    "min_p": [-0.1, 1.1],
    "presence_penalty": [2.1, -2.1],
    "frequency_penalty": [2.1, -2.1],
    "repetition_penalty": [0, math.inf],
    "logit_bias": [{-1: 1.0}, {1: math.nan}, {1: math.inf}, {"1": 1.0}, [1]],
    "allowed_token_ids": [[], [-1], [1.0], "12"],
    "bad_words": [[""], [1]],
    "min_tokens": [-1, 17],
    "max_tokens": [0],
    "seed": [2**64, 1.0],
    "stop": ["", ["a", ""], 3],
    "stop_token_ids": [[-1], 3],
    "logprobs": [-2],
    "prompt_logprobs": [-2],
    "logprobs_mode": ["raw_logits"],
}

#: The fields that make no processor active. Every other field must belong to a processor.
INERT_FIELDS = (
    "n",
    "max_tokens",
    "seed",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "logprobs",
    "prompt_logprobs",
    "logprobs_mode",
    "skip_special_tokens",
    "include_stop_str_in_output",
    "detokenize",
)
#: For each field that belongs to a processor, a value that changes the distribution.
ACTIVE = {
    "allowed_token_ids": [1],
    "bad_words": ["tokenized below"],
    "structured_outputs": {"regex": "masked below"},
    "min_tokens": 9,
    "logit_bias": {1: 1.0},
    "repetition_penalty": 1.5,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.5,
    "min_p": 0.5,
    "top_k": 1,
    "top_p": 0.1,
    "temperature": 0.5,
}


@pytest.mark.parametrize("field", FIELDS)
def test_a_bad_value_is_refused_by_name(field):
    for value in [math.nan, *REFUSED.get(field, [])]:
        with pytest.raises(ValueError, match=rf"\b{field}\b"):
            SamplingParams(**{field: value})


def test_fields_are_normalised():
    params = SamplingParams(stop="x", stop_token_ids=torch.tensor([3]), seed=-1)
    assert (params.stop, params.stop_token_ids, params.seed) == (("x",), (3,), None)
    assert dataclasses.replace(params) == params
    assert SamplingParams().stop == SamplingParams().stop_token_ids == ()


@pytest.mark.parametrize(
    "settings", [{"logit_bias": {4: 1.0}}, {"allowed_token_ids": [4]}, {"stop_token_ids": [4]}]
)
def test_an_id_outside_the_vocabulary_is_refused_by_name(settings):
    SampleRow(SamplingParams(**settings), 5)
    with pytest.raises(ValueError, match=next(iter(settings))):
        SampleRow(SamplingParams(**settings), 4)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("logits", {"logits": torch.zeros(4)}),
        ("logits", {"logits": torch.zeros(2, 4, dtype=torch.int32)}),
        ("vocab_size", {"logits": torch.zeros(2, 0)}),
        ("params", {"params": [SamplingParams()]}),
        ("params", {"params": [None, None]}),
        ("bad_words", {"params": SamplingParams(bad_words=["a"])}),
        ("structured_outputs", {"params": SamplingParams(structured_outputs={"regex": "a"})}),
        ("positions", {"positions": [0, -1]}),
        ("positions", {"positions": [0]}),
        ("prompt_token_ids", {"prompt_token_ids": [[4], []]}),
        ("output_token_ids", {"output_token_ids": [[], [-1]]}),
        ("output_token_ids", {"output_token_ids": [1, 2]}),
        ("backend", {"backend": "fast"}),
    ],
)
def test_a_bad_call_is_refused_by_name(name, arguments):
    with pytest.raises(ValueError, match=name):
        sample(**{"logits": torch.zeros(2, 4), "params": SamplingParams(), **arguments})


def test_rows_of_another_vocabulary_are_refused():
    with pytest.raises(ValueError, match="vocab_size"):
        Sampler(4, torch.float32, "cpu")(torch.zeros(1, 4), [SampleRow(SamplingParams(), 9)])


def test_no_rows(backend):
    output = backend.sample(torch.zeros(0, 4), SamplingParams(logprobs=1))
    assert (output.token_ids.shape, output.token_ids.dtype) == ((0,), torch.int64)
    assert output.logprobs == []


def test_unseeded_rows_draw_their_seeds_from_torch():
    def tokens(seed):
        torch.manual_seed(seed)
        return sample(torch.zeros(3, 5000), SamplingParams()).token_ids.tolist()

    assert tokens(0) == tokens(0) != tokens(1)
    assert len(set(tokens(0))) == 3


@pytest.mark.parametrize(
    "fields",
    [{}, {"seed": -3}, {"temperature": 0}, {"logprobs": 1}, {"logit_bias": {7: 2.0}}],
    ids=str,
)
def test_one_params_for_all_rows_equals_one_for_each(backend, fields):
    logits = torch.randn(3, 200, generator=torch.Generator().manual_seed(0))

    def drawn(params):
        torch.manual_seed(1)
        output = backend.sample(logits, params)
        return output.token_ids.tolist(), output.logprobs, torch.rand(1).item()

    params = SamplingParams(**fields)
    assert drawn(params) == drawn([params] * 3)


def test_the_position_defaults_to_the_output_length():
    def token(**history):
        return int(sample(torch.zeros(1, 5000), SamplingParams(seed=0), **history).token_ids)

    assert (
        token(output_token_ids=[[1, 2]]) == token(positions=[2]) != token() == token(positions=[0])
    )


def test_penalties_follow_their_formulas(backend):
    params = SamplingParams(
        repetition_penalty=2.0,
        frequency_penalty=0.25,
        presence_penalty=0.5,
        logprobs=-1,
        logprobs_mode="processed_logprobs",
    )
    history = {"prompt_token_ids": [[1, 2]], "output_token_ids": [[3, 4, 4]]}
    report = backend.sample([[0.0, 4.0, -1.0, 4.0, -1.0]], params, **history).logprobs[0]
    logits = [report[token].logprob - report[0].logprob for token in range(5)]
    assert logits == pytest.approx([0, 2, -2, 2 - 0.75, -2 - 1])


def test_bans_come_and_go_with_the_output(backend):
    params = SamplingParams(temperature=0, min_tokens=2, bad_words=["1 1", "the prompt, then 1"])
    row = SampleRow(params, 4, [3], eos_token_ids=[0], bad_word_ids=[[1, 1], [3, 1]])
    for _ in range(3):
        row.append(int(backend.run(torch.tensor([[3.0, 2.0, 1.0, 0.0]]), [row]).token_ids))
    assert row.output == [1, 2, 0]


def test_the_shortcut_knows_every_field():
    known = [*INERT_FIELDS, *(field for processor in PROCESSORS for field in processor.fields)]
    assert sorted(known) == sorted(FIELDS)
    assert set(ACTIVE) == set(FIELDS) - set(INERT_FIELDS)


@pytest.mark.parametrize("field", ACTIVE)
def test_each_field_makes_its_processor_active(field):
    params = SamplingParams(**{field: ACTIVE[field]})
    row = SampleRow(params, 3, eos_token_ids=[0], bad_word_ids=[[2]] if params.bad_words else ())
    row.append(1)
    row.mask = b"\x05" if params.structured_outputs else None
    assert [field in p.fields for p in PROCESSORS] == [bool(p.active(row)) for p in PROCESSORS]
    logits = torch.tensor([1.0, 2.0, 3.0])
    processed = process(logits, row).double()
    assert torch.equal(processed, process(logits, row, shortcut=False))
    assert not torch.equal(processed, logits.double())


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_shortcut_copies_nothing_and_gives_the_full_result(temperature):
    logits = torch.randn(20, 300, generator=torch.Generator().manual_seed(0)).bfloat16()
    params = SamplingParams(temperature=temperature, logprobs=2, logprobs_mode="processed_logprobs")
    rows = [SampleRow(params, 300, seed=seed) for seed in range(20)]
    assert process(logits[0], rows[0]).data_ptr() == logits.data_ptr()
    assert process(logits[0], rows[0], shortcut=False).data_ptr() != logits.data_ptr()
    short, full = (reference_op.sample(logits, rows, shortcut=flag) for flag in (True, False))
    assert torch.equal(short.token_ids, full.token_ids)
    assert short.logprobs == full.logprobs
