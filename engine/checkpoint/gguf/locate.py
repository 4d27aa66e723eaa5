"""Finds the GGUF file that a model's name means, and fetches it. It imports nothing of `gguf`."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub as hub

from ..source import Source, headline

MAGIC = b"GGUF"
_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TYPE = re.compile(r"(?:UD-)?(?<![A-Z0-9])([IT]?Q\d|B?F16|F32|MXFP4)\w*", re.IGNORECASE)
#: Vision towers, draft heads and importance matrices are GGUF files too.
_NOT_A_MODEL = re.compile(r"mmproj|^mtp-|(^|[._-])imatrix\.gguf$|^imatrix", re.IGNORECASE)
#: This is a model that was made with an importance matrix.
_WEIGHTED = re.compile(r"Q\d\w*[.-]imatrix\.gguf$", re.IGNORECASE)
_USUAL = "Q4_K_M", "Q8_0"
_MOST_SPLITS, _MOST_SHOWN = 1024, 30


def splits_of(name: str) -> list[str]:
    """The names of all the files of the model that this one is part of, in their order."""
    if not (split := _SPLIT.search(name)):
        return [name]
    if not 0 < int(split[1]) <= (count := int(split[2])) <= _MOST_SPLITS:
        raise ValueError(f"{name} cannot be a split: there are from 1 to {_MOST_SPLITS}")
    return [_SPLIT.sub(f"-{n + 1:05}-of-{count:05}", name) for n in range(count)]


def named_file(model: str, revision: str | None) -> Path | None:
    """The one that `model` names: by its path, or as REPOSITORY:TYPE or FOLDER:TYPE."""
    if os.path.isdir(path := Path(os.path.expanduser(model))):
        return None
    if os.path.isfile(path):
        with path.open("rb") as file:
            if path.suffix.lower() != ".gguf" and file.read(len(MAGIC)) != MAGIC:
                return None
        if revision not in (None, "main"):
            raise ValueError(f"{model} is a file, and so has no revision {revision!r}")
        return path
    place, _, tag = model.rpartition(":")
    if tag and (re.fullmatch(r"[\w.-]+/[\w.-]+", place) or _folder(place)):
        names, trouble = _files_in(place, revision)
        if not (models := _models(names)):
            cause = f"could not be listed on the Hub: {trouble}" if trouble else "has no GGUF file"
            raise FileNotFoundError(f"{place} {cause}")
        return _fetched(place, _chosen(place, models, tag, trouble), revision)
    if path.suffix.lower() == ".gguf" and (model.count("/") != 1 or path.parent.is_dir()):
        raise FileNotFoundError(
            f"there is no file {model}; for one on the Hub, write OWNER/REPOSITORY:{path.name}"
        )
    return None


def only_file(place: str, revision: str | None) -> Path | None:
    """The usual one of a repository or a folder whose weights are all in GGUF files."""
    names, trouble = _files_in(place, revision)
    if not (models := _models(names)) or any(name.endswith(".safetensors") for name in names):
        return None
    tag = next((tag for tag in _USUAL if _matching(models, tag)), None)
    name = _chosen(place, models, tag, trouble)
    logging.getLogger("verikern").info(f"{place}: using {name}")
    return _fetched(place, name, revision)


def _folder(place: str) -> Path | None:
    return Path(path) if os.path.isdir(path := os.path.expanduser(place)) else None


def _files_in(place: str, revision: str | None) -> tuple[list[str], str | None]:
    """With why the Hub did not answer, if it did not. They are then those in its cache."""
    folder, trouble = _folder(place), None
    if not folder:
        try:
            return hub.list_repo_files(place, revision=revision), None
        except Exception as error:  # the client raises its transport's own types
            trouble = headline(error)
        try:
            cached = hub.snapshot_download(
                place, revision=revision, local_files_only=True, ignore_patterns="*"
            )
        except (OSError, ValueError):
            return [], trouble
        folder = Path(cached)
    paths = *folder.glob("*"), *folder.glob("*/*")  # a type's splits may have a folder
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()], trouble


def _models(names: Sequence[str]) -> list[str]:
    """Each by its first file."""
    files = (name for name in names if name.lower().endswith(".gguf") and "../" not in name)
    models = (
        name
        for name in files
        if not _NOT_A_MODEL.search(_WEIGHTED.sub("", name.rpartition("/")[2]))
    )
    return sorted({_SPLIT.sub(r"-00001-of-\2", name) for name in models})


def _matching(models: Sequence[str], tag: str) -> list[str]:
    """Those with this name; or of this type; or else with this as a part of their name."""
    named = [name for name in models if tag.lower() in (name.lower(), Path(name).name.lower())]
    typed = [name for name in models if _type_of(name).lower() == tag.lower()]
    part = re.compile(rf"(^|[-._/]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    return named or typed or list(filter(part.search, models))


def _type_of(name: str) -> str:
    return [name, *(found[0] for found in _TYPE.finditer(name))][-1]


def _chosen(place: str, models: Sequence[str], tag: str | None, trouble: str | None) -> str:
    if len(found := _matching(models, tag) if tag else models) == 1:
        return found[0]
    among = found or models
    tags = [t if _matching(models, t := _type_of(name)) == [name] else name for name in among]
    choices = f"write {place}:TYPE with one of {', '.join(tags[:_MOST_SHOWN])}"
    if found:
        raise ValueError(f"{place} has several {f'{tag} ' * bool(tag)}GGUF files; {choices}")
    if trouble:
        raise FileNotFoundError(
            f"{place}:{tag} is not cached, and the Hub could not be reached; {choices}"
        )
    raise FileNotFoundError(f"{place} has no {tag} file; {choices}")


def _fetched(place: str, name: str, revision: str | None) -> Path:
    source = Source(place, revision, first=name)
    first, *_ = map(source.require, splits_of(name))
    return first
