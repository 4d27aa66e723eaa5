import pytest

from verikern.cli.arguments import parser
from verikern.cli.shared import sampling_params


@pytest.mark.parametrize(
    ("flags", "temperature"),
    [("", 0), ("--top-p 0.9", 1), ("--seed 3", 1), ("--top-k 5 --temperature 0", 0)],
)
def test_a_flag_that_needs_a_draw_is_not_silently_greedy(flags, temperature):
    args = parser().parse_args(["generate", "Hello", *flags.split()])
    assert sampling_params(args).temperature == temperature
