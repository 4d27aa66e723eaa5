"""The one channel for "this is not what you would expect": logged once, and kept to be queried."""

import logging

_logger = logging.getLogger("verikern")
_issued: dict[str, None] = {}


def warn_once(message: str) -> None:
    if message not in _issued:
        _issued[message] = None
        _logger.warning(message)


def notices() -> list[str]:
    """What this process has been warned of, such as a fall to the reference, oldest first."""
    return list(_issued)
