"""Each way to install gives a package that answers a prompt from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from verikern.accelerated.native import build

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
FALLBACK = "Running on the PyTorch reference"
PROBE = "import torch, verikern as vk; print(vk.Linear(torch.ones(2, 2).bfloat16()).backend)"
MAIN = "import sys, verikern.cli.main as m; sys.exit(m.main())"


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
    if kind == "wheel":
        run(sys.executable, "-m", "nox", "-s", "wheel", cwd=checkout)
    else:
        run(sys.executable, "-m", "build", "--sdist", cwd=checkout)
    (archive,) = (checkout / "dist").iterdir()
    return shutil.copy(archive, checkout.parent)


def install(package, prefix, *others, **environment):
    """Into a new environment, which borrows this one's packages where it lacks them."""
    venv.create(prefix, symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", "--no-compile"
    if others:
        run(*pip, *others, cwd=prefix)
    run(*pip, "--no-deps", package, cwd=prefix, **environment)
    # This environment's own .pth files, an editable install's among them, are not followed.
    (packages,) = prefix.glob("lib/*/site-packages")
    lent = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    (packages / "dependencies.pth").write_text("\n".join(lent))


def info_and_log(prefix):
    """`verikern info`, and what `generate` wrote to stderr. No other program is on the PATH."""
    bare = {"cwd": prefix, "PATH": str(prefix / "bin")}
    location = run("python", "-c", "import verikern; print(verikern.__file__)", **bare).stdout
    assert Path(location).is_relative_to(prefix)
    options = "--model", MODEL, "--max-tokens", "16", "--temperature", "0"
    answer = run("verikern", "generate", *options, QUESTION, **bare)
    assert "Paris" in answer.stdout
    return json.loads(run("verikern", "info", "--json", **bare).stdout), answer.stderr


def backend_of_a_layer(prefix):
    return run(prefix / "bin/python", "-c", PROBE, cwd=prefix).stdout.strip()


def cpp_rows(info):
    return [row for row in info["kernels"] if row["name"] in build.CPU.kernels]


@pytest.mark.parametrize("kind", ["sdist", "git"])
def test_an_install_from_source_answers_on_the_cpp_kernels(kind, checkout, tmp_path):
    install(requirement(kind, checkout), tmp_path / "venv")
    shutil.rmtree(checkout)
    assert backend_of_a_layer(tmp_path / "venv") != "reference"
    assert FALLBACK not in info_and_log(tmp_path / "venv")[1]


def test_the_wheel_needs_no_compiler_and_runs_with_either_torch(checkout, tmp_path):
    wheel = requirement("wheel", checkout)
    shutil.rmtree(checkout)
    assert re.search(rf"-py3-none-manylinux.*_{build.MACHINE}\.whl$", wheel)
    library = zipfile.Path(wheel, f"verikern/accelerated/cpu/lib/{build.CPU.library.name}")
    assert all(f"vk_{tier}_linear".encode() in library.read_bytes() for tier in build.CPU.kernels)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    here = json.loads(run(sys.executable, "-c", MAIN, "info", "--json", cwd=tmp_path).stdout)
    builds = set()
    for name, others in {"ours": (), "other": other_torch()}.items():
        install(wheel, prefix := tmp_path / name, *others, CXX="false")
        info, log = info_and_log(prefix)
        answer = run("python", "-c", example, cwd=prefix, PATH=str(prefix / "bin"))
        assert "Paris" in answer.stdout and FALLBACK not in log + answer.stderr
        assert [(r["name"], r["evidence"]) for r in cpp_rows(info)] == [
            (r["name"], r["evidence"]) for r in cpp_rows(here)
        ]
        builds.add(info["torch"].endswith("+cpu"))
        shutil.rmtree(prefix)
    assert builds == {False, True}


def other_torch():
    """pip's arguments for the CUDA build if this environment has the CPU one, and the reverse."""
    if torch.version.cuda:
        index = os.environ.get("TORCH_INDEX_URL") or "https://download.pytorch.org/whl/cpu"
        return "torch==2.13.0", f"--index-url={index}"
    return ("torch==2.14.1",)


def test_without_a_compiler_it_answers_on_the_reference_and_says_so_once(checkout, tmp_path):
    install(requirement("sdist", checkout), tmp_path / "venv", CXX=str(tmp_path / "no-such-c++"))
    info, log = info_and_log(tmp_path / "venv")
    assert backend_of_a_layer(tmp_path / "venv") == "reference"
    assert all(row["unavailable"] for row in cpp_rows(info))
    assert log.count(FALLBACK) == 1
    assert log.count("no C++ compiler") == 1
