"""The forms that flags take, vLLM's among them."""

import pytest

from verikern.cli.arguments import parser


@pytest.mark.parametrize(
    ("values", "origins"),
    [
        ([], []),
        (["[]"], []),
        (["*"], ["*"]),
        (['["http://a", "http://b"]'], ["http://a", "http://b"]),
        (["http://a, http://b", "http://[::1]:3"], ["http://a", "http://b", "http://[::1]:3"]),
    ],
)
def test_allowed_origins(values, origins):
    flags = [f"--allowed-origins={value}" for value in values]
    assert parser().parse_args(["serve", *flags]).allowed_origins == origins


@pytest.mark.parametrize("value", ["", "[http://a]", "[1]", "http://a,"])
def test_what_is_no_list_of_origins(value, capsys):
    with pytest.raises(SystemExit, match="2"):
        parser().parse_args(["serve", f"--allowed-origins={value}"])
    assert "not a list of origins" in capsys.readouterr().err
