"""Each way to install gives a package that answers a prompt from outside the checkout."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
FALLBACK = "Running on the PyTorch reference"
PROBE = """
import torch, verikern as vk
print(vk.__file__, vk.Linear(torch.ones(2, 2, dtype=torch.bfloat16)).backend, sep="\\n")
"""


def run(*command, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=cwd, env=inherited | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def checkout(tmp_path):
    """A repository of the working tree's files, without anything that was built in it."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path / "checkout"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    run("git", *identity, "commit", "--no-gpg-sign", "-m", "Snapshot", cwd=copy)
    return copy


def requirement(kind, checkout):
    if kind == "git":
        return f"git+{checkout.as_uri()}"
    run(sys.executable, "-m", "build", f"--{kind}", "--outdir", "../dist", cwd=checkout)
    (archive,) = (checkout.parent / "dist").iterdir()
    return archive


def install_and_generate(kind, checkout, **environment):
    """Returns the backend that a bf16 layer gets, and what the command wrote to stderr."""
    home = checkout.parent
    prefix = home / "venv"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin/python"
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--no-deps", requirement(kind, checkout), cwd=home, **environment)
    shutil.rmtree(checkout)
    # Lends this environment's dependencies. Its own .pth files, an editable install's among them,
    # are not followed.
    (packages,) = prefix.glob("lib/*/site-packages")
    lent = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    (packages / "dependencies.pth").write_text("\n".join(lent))

    location, backend = run(python, "-c", PROBE, cwd=home).stdout.splitlines()
    assert Path(location).is_relative_to(packages)
    options = "--model", MODEL, "--max-tokens", "16", "--temperature", "0"
    answer = run(prefix / "bin/verikern", "generate", *options, QUESTION, cwd=home)
    assert "Paris" in answer.stdout
    return backend, answer.stderr


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_answers_on_the_cpp_kernels(kind, checkout):
    backend, log = install_and_generate(kind, checkout)
    assert backend != "reference"
    assert FALLBACK not in log


def test_without_a_compiler_it_answers_on_the_reference_and_says_so_once(checkout):
    backend, log = install_and_generate("sdist", checkout, CXX=str(checkout.parent / "no-such-c++"))
    assert backend == "reference"
    assert log.count(FALLBACK) == 1
    assert log.count("no C++ compiler") == 1
