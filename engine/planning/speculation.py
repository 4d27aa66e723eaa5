"""What `speculative_config` asks for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...ops.checks import positive_int
from ...registry import UnsupportedError

SpeculativeConfig = str | Mapping[str, Any] | None

#: vLLM's. Matches of any length are followed, so the longest makes no difference.
_NUMBERS = "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"


class Speculation(NamedTuple):
    #: That one sequence drafts in a step.
    most_tokens: int = 31
    #: The fewest tokens that must match an earlier passage.
    least_match: int = 2


def speculation(config: SpeculativeConfig, invariant: bool) -> Speculation | None:
    """With kernels that are not `invariant` it could change a bit, so it has to be asked for."""
    usual = Speculation()
    if config is None or config == "auto":
        return usual if config and invariant else None
    if not isinstance(config, Mapping):
        raise ValueError(f"speculative_config must be 'auto', None or a dict, not {config!r:.40}")
    given = {key: value for key, value in config.items() if value is not None}
    for key in given.keys() - _NUMBERS:
        if key not in ("method", "model") or given[key] not in ("ngram", "[ngram]"):
            raise UnsupportedError(
                f"speculative_config's {key}={given[key]!r:.40} is not implemented; only the "
                f"method 'ngram' is, with {', '.join(_NUMBERS)}"
            )
    most, least, _ = (
        positive_int(f"speculative_config's {key}", given.get(key, default))
        for key, default in zip(_NUMBERS, (*usual, 1), strict=True)
    )
    return Speculation(most, least)
