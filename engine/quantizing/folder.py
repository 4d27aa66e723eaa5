"""Writes a checkpoint's folder, which appears whole or not at all."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

_SHARD_BYTES = 1 << 30


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Gives a folder beside `path`, which gets that name at the end. An empty one is replaced."""
    path = path.expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists, and is never overwritten; name a new folder")
    if path == Path.cwd() or os.path.ismount(path):
        raise FileExistsError(f"{path} is in use, and cannot be replaced; name a folder within it")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name[:100]}.unfinished-{uuid.uuid4().hex[:8]}")
    try:
        draft.mkdir()
        yield draft
        for written in draft.iterdir():
            with written.open("rb") as file:
                os.fsync(file.fileno())
        draft.rename(path)  # which fails if something has been put there since
    finally:
        shutil.rmtree(draft, ignore_errors=True)


class Shards:
    """Holds tensors until they fill a file."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._held = folder, dict[str, Tensor]()
        #: The names in each file that has been written.
        self._written: list[list[str]] = []
        self._held_bytes = self._bytes = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._held and self._held_bytes + size > _SHARD_BYTES:
            self._write()
        self._held |= tensors
        self._held_bytes, self._bytes = self._held_bytes + size, self._bytes + size

    def finish(self) -> None:
        self._write()
        count, weight_map = len(self._written), dict[str, str]()
        for index, names in enumerate(self._written):
            file = f"model{f'-{index + 1:05}-of-{count:05}' * (count > 1)}.safetensors"
            (self._folder / str(index)).rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            listed = {"metadata": {"total_size": self._bytes}, "weight_map": weight_map}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(listed, indent=2))

    def _write(self) -> None:
        path = self._folder / str(len(self._written))
        try:
            save_file(self._held, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"could not write to {self._folder.parent}: {error}") from None
        path.chmod(self._folder.stat().st_mode & 0o666)  # the library makes its files private
        self._written.append(list(self._held))
        self._held, self._held_bytes = {}, 0
