"""The server's own flags. The command's help shows the defaults, so this must not load torch."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..engine.planning.defaults import DEFAULT_LOG_INTERVAL


@dataclass(frozen=True, kw_only=True)
class Settings:
    served_model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: Sequence[str] = field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()
    max_queued_requests: int = 1024
    shutdown_timeout: float = 300
    log_stats_interval: float = DEFAULT_LOG_INTERVAL
    enable_vllm_metric_names: bool = False

    def __post_init__(self) -> None:
        # An unset shell variable must not open the server to every address, or to every client.
        names = ("served_model_name", self.served_model_name), ("host", self.host)
        for name, value in (*names, *(("api_key", key) for key in self.api_keys)):
            if not value.strip():
                raise ValueError(f"{name} must not be empty")
        if any(key != key.strip() or "\n" in key for key in self.api_keys):
            raise ValueError("api_key must be one line, with no white space at either end")
        object.__setattr__(self, "allowed_origins", tuple(map(_origin, self.allowed_origins)))
        if not 0 <= self.port <= 65535:
            raise ValueError(f"port must be from 0 to 65535, not {self.port}")
        for name in ("max_queued_requests", "shutdown_timeout", "log_stats_interval"):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise ValueError(f"{name} must be a finite number of at least 0, not {value}")


def _origin(given: str) -> str:
    """As a browser writes it."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", given.lower().rstrip("/"))
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise ValueError(
            f"allowed_origins takes * or origins such as http://localhost:3000, not {given!r}"
        )
    return origin
