"""What the benchmarks share: the peers' folder, and llama.cpp's copies of a model."""

import os
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

HERE = Path(__file__).resolve().parent
DEFAULT_DIR = Path.home() / ".cache/verikern-peers"


def install(peers_dir: Path, *names: str) -> None:
    """The names are those of install_peers.sh."""
    subprocess.run([HERE / "install_peers.sh", peers_dir, *names], check=True, stdout=sys.stderr)


def local_folder(model: str) -> str:
    if Path(model).is_dir():
        return model
    return snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])


def gguf(folder: str, peers_dir: Path, kind: str) -> Path:
    """The model as BF16, or as one of llama.cpp's quantized types. It is made once."""
    path = peers_dir.resolve() / f"{Path(folder).name}-{kind.lower()}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if kind == "BF16":
            script = peers_dir / "llama.cpp/convert_hf_to_gguf.py"
            flags = ["--outtype", "bf16", "--outfile", partial]
            output_of([peers_dir / "llama-env/bin/python", script, folder, *flags])
        else:
            quantize = peers_dir / "llama.cpp/build/bin/llama-quantize"
            output_of([quantize, gguf(folder, peers_dir, "BF16"), partial, kind])
        partial.rename(path)
    return path


def output_of(command: list[object], env: dict[str, str] | None = None) -> str:
    words = list(map(str, command))
    result = subprocess.run(words, env=os.environ | (env or {}), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{words[0]} failed:\n{result.stdout[-2000:]}{result.stderr[-4000:]}")
    return result.stdout
