"""A negative prompt makes two passes a step, and Cache-DiT must be told so beforehand."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from ..registry import UnsupportedError
from .families import FAMILIES, Family
from .steps import StepCounter


def fit_caches(
    config: Any, family: Family, pipeline: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Gives `config` one cache for each pass of this request."""
    base = next(kind for kind in type(pipeline).__mro__ if kind.__name__ in FAMILIES)
    own_call = type(pipeline).__call__ is not base.__call__
    if own_call and config.enable_separate_cfg is not None:
        return  # only its author knows what it does
    given = _arguments(base, (), {}) | _arguments(type(pipeline), args, kwargs)
    negative = any(all(given[n] is not None for n in names) for names in family.negative_prompts)
    config.enable_separate_cfg = negative and given["true_cfg_scale"] > 1


def check_caches(config: Any, steps: StepCounter) -> None:
    """A subclass may make passes that its arguments do not tell of."""
    count = steps.computed_steps + steps.skipped_steps
    if steps.skipped_steps and steps.forwards != count * (2 if config.enable_separate_cfg else 1):
        raise UnsupportedError(
            f"the pipeline made {steps.forwards} passes in {count} steps, so Cache-DiT reused the "
            f"wrong ones under enable_separate_cfg={config.enable_separate_cfg}; set that in its "
            "DBCacheConfig to whether there are two a step, or pass cache_dit=False"
        )


def _arguments(kind: type, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(kind.__call__).bind_partial(None, *args, **kwargs)
    bound.apply_defaults()
    return {**bound.arguments, **kwargs}
