import pytest

from verikern.cli.arguments import parser
from verikern.cli.shared import sampling_params
from verikern.engine.text.generation import Generation


@pytest.mark.parametrize(
    ("flags", "temperature"),
    [("", 0), ("--top-p 0.9", 1), ("--seed 3", 1), ("--top-k 5 --temperature 0", 0)],
)
def test_a_flag_that_needs_a_draw_is_not_silently_greedy(flags, temperature):
    args = parser().parse_args(["generate", "Hello", *flags.split()])
    assert sampling_params(args, Generation(frozenset(), {})).temperature == temperature


@pytest.mark.parametrize(
    ("flags", "expected"), [("", (0.6, 20, 99)), ("--top-k 5 --max-tokens 7", (0.6, 5, 7))]
)
def test_the_models_defaults_stand_in_for_flags(flags, expected):
    generation = Generation(frozenset(), {"temperature": 0.6, "top_k": 20, "max_tokens": 99})
    params = sampling_params(parser().parse_args(["chat", *flags.split()]), generation)
    assert (params.temperature, params.top_k, params.max_tokens) == expected
