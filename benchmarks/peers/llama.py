"""llama.cpp: its copies of a model, its predictions and its speed."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from verikern.bench import quality
from verikern.bench.speed import Workload
from verikern.engine.quantizing import samples
from verikern.registry import thread_count

from .install import install, output_of
from .results import LONG, WEIGHTED


def gguf(folder: str, peers_dir: Path, kind: str) -> Path:
    """The model as BF16, or as one of llama.cpp's quantized types. It is made once."""
    if not (path := _path(folder, peers_dir, kind)).exists():
        partial = path.with_suffix(".partial")
        if kind == "BF16":
            script = peers_dir / "llama.cpp/convert_hf_to_gguf.py"
            flags = ["--outtype", "bf16", "--outfile", partial]
            output_of([peers_dir / "llama-env/bin/python", script, folder, *flags])
        else:
            quantize = peers_dir / "llama.cpp/build/bin/llama-quantize"
            weighted = ["--imatrix", _importance(folder, peers_dir)] if kind in WEIGHTED else []
            output_of([quantize, *weighted, gguf(folder, peers_dir, "BF16"), partial, kind])
        partial.rename(path)
    return path


def _importance(folder: str, peers_dir: Path) -> Path:
    """An importance matrix, from the text that `verikern quantize` calibrates on."""
    model = gguf(folder, peers_dir, "Q8_0")
    if not (path := model.with_suffix(".imatrix.gguf")).exists():
        text, partial = path.with_suffix(".txt"), path.with_suffix(".partial.gguf")
        text.write_bytes(b"\n".join(map(Path.read_bytes, samples.TEXTS)))
        program = peers_dir / "llama.cpp/build/bin/llama-imatrix"
        output_of(
            [program, "-m", model, "-f", text, "-o", partial, "--no-ppl", "-t", thread_count()]
        )
        partial.rename(path)
    return path


def convert_without_a_tokenizer(folder: str, peers_dir: Path, kind: str) -> None:
    """Makes the file that `gguf` then gives, in a type that the converter itself can write."""
    if not (path := _path(folder, peers_dir, kind)).exists():
        script, partial = Path(__file__).with_name("llama_convert.py"), path.with_suffix(".partial")
        command = [peers_dir / "llama-env/bin/python", script, peers_dir / "llama.cpp", folder]
        output_of([*command, "--outtype", kind.lower(), "--outfile", partial])
        partial.rename(path)


def _path(folder: str, peers_dir: Path, kind: str) -> Path:
    return peers_dir.resolve() / f"{Path(folder).name}-{kind.lower()}.gguf"


def logits_program(peers_dir: Path) -> Path:
    """Builds llama_logits.cpp."""
    source = peers_dir.resolve() / "llama.cpp"
    libraries = source / "build/bin"
    program = libraries / "llama_logits"
    flags = [f"-I{source}/include", f"-I{source}/ggml/include", f"-L{libraries}", "-lllama"]
    compiler = [*os.environ.get("CXX", "c++").split(), Path(__file__).with_name("llama_logits.cpp")]
    output_of([*compiler, *flags, f"-Wl,-rpath,{libraries}", "-o", program])
    return program


def predictions(path: Path, peers_dir: Path, cut: list[list[int]]) -> Tensor:
    """What `quality.predictions` gives, for the GGUF file at `path`."""
    program = logits_program(peers_dir)
    scored = quality.WINDOW // 2
    command = map(str, (program, path, thread_count(), quality.WINDOW - 1, scored - 1))
    tokens = np.array(cut, dtype=np.int32)[:, :-1].tobytes()
    logits = subprocess.run(list(command), input=tokens, capture_output=True, check=True).stdout
    return torch.frombuffer(bytearray(logits), dtype=torch.float32).view(len(cut), scored, -1)


class LlamaCpp:
    """With flash attention on or off, whichever is faster for the workload."""

    def __init__(self, folder: str, peers_dir: Path, backend: str, repeats: int) -> None:
        self._folder, self._dir, self._repeats = folder, peers_dir.resolve(), repeats
        self._program = self._dir / "llama.cpp/build/bin/llama-batched-bench"
        self._env: dict[str, str] = {}
        self._flash: dict[str, list[str]] = {}
        install(peers_dir, "llama.cpp")
        if backend == "avx2":
            install(peers_dir, "llama.cpp-avx2")
            libraries = self._dir / "llama.cpp/build-avx2/bin"
            self._env = {"LD_LIBRARY_PATH": str(libraries)}
            if f"{libraries}/libggml-cpu.so" not in output_of(["ldd", self._program], self._env):
                sys.exit(f"{self._program} would not load the AVX2 library in {libraries}")

    def rate(self, kind: str, w: Workload) -> float:
        # Attention is the same for every type of weights, so the setting that wins a workload for
        # the first is kept for the others. Each run of the long one needs a slow prefill.
        repeats, settings = (
            1 if w.name == LONG else self._repeats,
            self._flash.get(w.name, ["on", "off"]),
        )
        rates = {flash: self._run(kind, w, flash, repeats) for flash in settings}
        self._flash[w.name] = [max(rates, key=rates.__getitem__)]
        return max(rates.values())

    def _run(self, kind: str, w: Workload, flash: str, repeats: int) -> float:
        command = [self._program, "-m", gguf(self._folder, self._dir, kind), "-fa", flash]
        command += ["-t", thread_count(), "-c", w.seqs * (w.prompt + 256), "-npl", w.seqs]
        command += ["-npp", ",".join([str(w.prompt)] * repeats), "-ntg", w.steps or 1]
        lines = output_of([*command, "--output-format", "jsonl"], self._env).splitlines()
        results = [json.loads(line) for line in lines if line.startswith("{")]
        return statistics.median(r["speed_tg" if w.steps else "speed_pp"] for r in results)
