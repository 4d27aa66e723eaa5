"""Where a model's files come from: a folder, or one revision of a Hub repository."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors


class Source:
    def __init__(
        self, model: str | os.PathLike[str], revision: str | None = None, first: str = "config.json"
    ) -> None:
        """`first` is a file that it must have, and whose download settles the revision."""
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise ValueError(f"model must be a Hub name or a folder, not {model!r}")
        self.name = os.fspath(model)
        self.folder = Path(os.path.expanduser(self.name))
        self._revision: str | None = None
        self._unreached: set[str] = set()
        if self.folder.is_file():
            raise ValueError(
                f"{self.name} is a file, and not GGUF; give the folder that holds {first}"
            )
        if not self.folder.is_dir():
            path = download_first(self.name, first, revision)
            self.folder = path.parents[first.count("/")]
            self._revision = self.folder.name
        elif revision not in (None, "main"):
            raise ValueError(f"{self.name} is a folder, and so has no revision {revision!r}")

    def find(self, name: str) -> Path | None:
        """The file, downloaded if need be; None if the model does not have it."""
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ValueError(f"{self.name} refers to {name}, which is outside its folder")
        if (path := self.folder / name).is_file():
            return path
        if not self._revision or hub.try_to_load_from_cache(
            self.name, name, revision=self._revision
        ):
            return None  # the cache also records which files a revision lacks
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self._revision))
        except errors.LocalEntryNotFoundError:  # offline, a cached model must still open
            self._unreached.add(name)
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the client raises its transport's own types
            raise OSError(f"could not download {name} of {self.name}: {headline(error)}") from None

    def at_hand(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def require(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise FileNotFoundError(self.missing(name))

    def unreached(self, name: str) -> bool:
        """Whether `find` could not tell if the model has this file."""
        return name in self._unreached

    def missing(self, name: str) -> str:
        """Says why `find` did not find it."""
        if self.unreached(name):
            return f"{name} of {self.name} is not cached, and the Hub could not be reached"
        return f"{name} is missing from {self.name}"

    def read_json(self, name: str) -> dict[str, Any]:
        return read_json(self.require(name), f"{name} of {self.name}")


def download_first(model: str, name: str, revision: str | None = None) -> Path:
    """The file that shows `model`, which is no folder, to be on the Hub."""
    try:
        return Path(hub.hf_hub_download(model, name, revision=revision))
    except errors.HFValidationError:
        raise FileNotFoundError(f"{model!r} is not a folder or a Hub name") from None
    except Exception as error:
        raise FileNotFoundError(
            f"{model!r} is not a folder, and its {name} could not be fetched "
            f"from the Hub: {headline(error)}"
        ) from None


def read_json(path: Path, label: str | None = None) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{label or path} is cut off or not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{label or path} must hold a JSON object")
    return content


def headline(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
