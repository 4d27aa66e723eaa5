"""Installs the peers, fetches the model that they share, and runs their programs."""

import os
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

DEFAULT_DIR = Path.home() / ".cache/verikern-peers"
_SCRIPT = Path(__file__).resolve().parents[1] / "install_peers.sh"


def install(peers_dir: Path, *names: str) -> None:
    """The names are those of install_peers.sh."""
    subprocess.run([_SCRIPT, peers_dir, *names], check=True, stdout=sys.stderr)


def local_folder(model: str) -> str:
    if Path(model).is_dir():
        return model
    return snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])


def output_of(command: list[object], env: dict[str, str] | None = None) -> str:
    words = list(map(str, command))
    result = subprocess.run(words, env=os.environ | (env or {}), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{words[0]} failed:\n{result.stdout[-2000:]}{result.stderr[-4000:]}")
    return result.stdout
