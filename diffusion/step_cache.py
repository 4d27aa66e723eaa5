"""Cache-DiT, from the cache-dit package: who asks for it, and mounting it for one request."""

import contextlib
import copy
import logging
import os
from collections.abc import Iterator
from typing import Any

import torch

from .extra import require
from .patching import applied

VARIABLE = "VERIKERN_CACHE_DIT"

#: True, False, or one of cache-dit's configs.
Setting = Any


def check_setting(setting: Setting) -> None:
    if not isinstance(setting, bool) and not any(
        base.__name__ == "BasicCacheConfig" for base in type(setting).__mro__
    ):
        raise ValueError(
            f"cache_dit must be True, False or a cache_dit.DBCacheConfig, not {setting!r}"
        )


def requested(by_stage: Setting, by_request: Setting | None) -> Setting:
    """A request's own word wins. Its True takes the stage's config, if the stage has one."""
    if by_request is None:
        return by_stage or _by_environment()
    check_setting(by_request)
    return (by_stage or True) if by_request is True else by_request


def config_for(setting: Setting, blocks: int) -> Any:
    """A config of the request's own, as cache-dit writes to the one that it is given."""
    require("cache-dit")
    from cache_dit import DBCacheConfig

    if setting is True:
        default = DBCacheConfig()
        return (
            default if default.Fn_compute_blocks <= blocks else DBCacheConfig(Fn_compute_blocks=1)
        )
    first, last = setting.Fn_compute_blocks, setting.Bn_compute_blocks
    counts = isinstance(first, int) and isinstance(last, int)
    if not (counts and first >= 1 and 0 <= last <= blocks - first):
        raise ValueError(
            f"Fn_compute_blocks is {first} and Bn_compute_blocks is {last}; they must be at least "
            f"1 and 0, and together at most the transformer's {blocks} blocks"
        )
    return copy.deepcopy(setting)


def refuse_if_mounted(transformer: torch.nn.Module) -> None:
    """A cache of the caller's own would ignore `cache_dit=False`, or be baked into a graph."""
    if getattr(transformer, "_is_cached", False):
        raise ValueError(
            "cache-dit is already enabled on this pipeline; call "
            "cache_dit.disable_cache(pipeline), and give its config to the stage as cache_dit"
        )


@contextlib.contextmanager
def mounted(transformer: torch.nn.Module, config: Any) -> Iterator[None]:
    """A fresh cache, which leaves nothing behind.

    It goes on the transformer: given a pipeline, cache-dit patches its class, and so every other
    pipeline of that class. `disable_cache` leaves a patched forward and, on DiT, extra weights.
    """
    import cache_dit

    def enable() -> None:
        with _quiet():
            cache_dit.enable_cache(transformer, cache_config=config)

    with applied(transformer, enable):
        try:
            yield
        finally:
            with _quiet():
                cache_dit.disable_cache(transformer)


def _by_environment() -> bool:
    value = os.environ.get(VARIABLE, "")
    if value.lower() not in ("", "0", "false", "1", "true"):
        raise ValueError(f"{VARIABLE} must be 0 or 1, not {value!r}")
    return value.lower() in ("1", "true")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """cache-dit narrates every mount on stdout, which is for results."""

    def wanted(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR or "CACHE_DIT_LOG_LEVEL" in os.environ

    with contextlib.ExitStack() as stack:
        for handler in logging.getLogger("CACHE_DIT").handlers:  # all its loggers share these
            handler.addFilter(wanted)
            stack.callback(handler.removeFilter, wanted)
        yield
