"""llama.cpp's converter, quantizer, tokenizer and logits, where install_peers.sh has put them."""

import functools
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import torch

VARIABLE = "VERIKERN_PEERS"
_JOBS = Path(__file__).with_name("llama_cpp_jobs")
_LOGITS = Path(__file__).parents[4] / "benchmarks/peers/llama_logits.cpp"


class LlamaCpp:
    """It builds two small programs in `folder`."""

    def __init__(self, peers, folder):
        self.source, self._folder = Path(peers).resolve() / "llama.cpp", Path(folder)
        self._python = self.source.with_name("llama-env") / "bin/python"
        self._program = functools.cache(self._built)

    def convert(self, jobs):
        """Each job is the converter's arguments. It is slow to start, so they share a process."""
        order = json.dumps([list(map(str, job)) for job in jobs])
        path = f"{self.source}{os.pathsep}{self.source}/gguf-py"
        _run([self._python, _JOBS / "convert.py", order], PYTHONPATH=path)

    def quantize(self, path, kind):
        to = path.with_name(f"{path.stem}-{kind}.gguf")
        _run([self.source / "build/bin/llama-quantize", path, to, kind, 1])
        return to

    def logits(self, path, tokens):
        command = self._program(_LOGITS), path, 1, len(tokens), 0
        written = _run(command, np.array(tokens, np.int32).tobytes())
        return torch.frombuffer(bytearray(written), dtype=torch.float32).view(len(tokens), -1)

    def tokenize(self, path, texts):
        """Each text's ids, and the ids that end a reply."""
        given = "".join(f"{text}\0" for text in texts).encode()
        lines = _run([self._program(_JOBS / "tokens.cpp"), path], given).splitlines()
        *each, ends = ([*map(int, line.split())] for line in lines)
        return each, set(ends)

    def _built(self, source):
        program, libraries = self._folder / source.stem, self.source / "build/bin"
        flags = [f"-I{self.source}/include", f"-I{self.source}/ggml/include", f"-L{libraries}"]
        compiler = os.environ.get("CXX", "c++").split()
        _run([*compiler, source, *flags, "-lllama", f"-Wl,-rpath,{libraries}", "-o", program])
        return program


def _run(command, given=None, **variables):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    done = subprocess.run([*map(str, command)], input=given, capture_output=True, env=environment)
    assert not done.returncode, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout
