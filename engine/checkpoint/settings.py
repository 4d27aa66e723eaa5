"""A JSON object of settings, none of which may go unread."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ...registry import UnsupportedError


class Settings:
    """Reading a key accounts for it. A null is the same as no key."""

    def __init__(self, values: Any, path: str = "", defaults: "Settings | None" = None) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{path or 'it'} must be an object, not {shown(values)}")
        self._values = {key: value for key, value in values.items() if value is not None}
        self._prefix = f"{path}." if path else ""
        self._defaults = defaults
        self._unread = dict(self._values)
        self._children: list[Settings] = []

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.pop(key, None)
        if key not in self._values and self._defaults:
            return self._defaults.get(key, default)
        return self._values.get(key, default)

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise KeyError(self._prefix + key)
        return value

    def one_of(self, key: str, *implemented: object) -> Any:
        """The setting, in lower case. The first of `implemented` is the default."""
        value = self.get(key, implemented[0])
        if (value := value.lower() if isinstance(value, str) else value) not in implemented:
            known = " or ".join(repr(each) for each in implemented if each is not None)
            raise UnsupportedError(
                f"{self._prefix}{key}={shown(value)} is not implemented, only {known}"
            )
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.get(key, default)) not in (True, False):
            raise ValueError(f"{self._prefix}{key} must be true or false, not {shown(value)}")
        return bool(value)

    def strings(self, key: str) -> list[str]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise ValueError(f"{self._prefix}{key} must be a list of strings")
        return value

    def child(self, key: str, defaults: "Settings | None" = None) -> "Settings":
        """The object under `key`, or an empty one. Its keys must be accounted for too."""
        self._children.append(Settings(self.get(key, {}), self._prefix + key, defaults))
        return self._children[-1]

    def names(self) -> list[str]:
        return list(self._values)

    def harmless(self, *keys: str) -> None:
        """Accounts for keys that cannot change the result, whatever they hold."""
        for key in keys:
            self._unread.pop(key, None)

    def refuse_the_rest(self) -> None:
        for key, value in self._unread.items():
            if value not in ({}, []):
                raise UnsupportedError(
                    f"{self._prefix}{key[:80]}={shown(value)} is not implemented"
                )
        for child in self._children:
            child.refuse_the_rest()


@contextmanager
def errors_in(where: str) -> Iterator[None]:
    """Says which settings an error is about."""
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"{where}: {error}") from None
    except KeyError as error:
        raise ValueError(f"{where}: {error} is missing") from None
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{where}: {error}") from None


def shown(value: object) -> str:
    text, most = repr(value), 80
    return text if len(text) <= most else f"{text[:most]}..."
