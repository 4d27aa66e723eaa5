"""The project's checks. Plain `nox` is the quick tier; `nox -s full` adds the slow tests.

Sessions run in the environment that nox was started from, so torch is installed once:
`pip install -e ".[dev,gpu]"`. Arguments after `--` go to pytest, or to `verikern conform`.
"""

import json
import os
import re
import runpy
import sys
import tempfile
import zipfile
from pathlib import Path
from shutil import copytree, ignore_patterns

import nox

ROOT = Path(__file__).resolve().parent
BACKENDS = list(runpy.run_path(str(ROOT / "registry/kernel.py"))["BACKENDS"])
SANITIZERS = "tests/accelerated/cpu/test_other_builds.py::test_the_sanitizers_find_nothing"
OLDER_CPUS = "tests/accelerated/cpu/test_other_builds.py::test_an_older_cpu_runs_its_best_tier"
RECORDING = "conforms_on_a_model or every_body_conforms or conforms_in_every_dtype"
BUILD_REPORT = "verikern/accelerated/cpu/lib/build.json"
NATIVE_FOLDERS = ("accelerated", "benchmarks", "examples", "tests")
NATIVE_SUFFIXES = (".h", ".cpp", ".cu", ".cuh")

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "tests"]


@nox.session
def lint(session: nox.Session) -> None:
    """Runs ruff on the Python, and clang-format on the C++ and CUDA."""
    _module(session, "ruff", "check", ".")
    _module(session, "ruff", "format", "--check", ".")
    files = [path for folder in NATIVE_FOLDERS for path in Path(folder).rglob("*")]
    native = sorted(str(path) for path in files if path.suffix in NATIVE_SUFFIXES)
    session.run(_beside_python("clang-format"), "--dry-run", "--Werror", *native, log=False)


@nox.session
def types(session: nox.Session) -> None:
    """Runs mypy on the source, laid out as it is installed."""
    package_dir = runpy.run_path("setup.py")["PACKAGE_DIR"]
    with tempfile.TemporaryDirectory() as tree:
        for package, folder in package_dir.items():
            target = Path(tree, *package.split("."))
            copytree(folder, target, ignore=ignore_patterns("__pycache__", "lib", "csrc"))
        options = f"--config-file={ROOT / 'pyproject.toml'}", f"--cache-dir={ROOT / '.mypy_cache'}"
        with session.chdir(tree):
            _module(session, "mypy", *options, "-p", "verikern")


@nox.session
def tests(session: nox.Session) -> None:
    """Runs the quick tests, which hold every kernel that this host can run to its op's record."""
    _pytest(session, "-m", "not slow")


@nox.session
@nox.parametrize("backend", BACKENDS, ids=BACKENDS)
def conformance(session: nox.Session, backend: str) -> None:
    """Prints one backend's conformance matrix."""
    from verikern.conformance.harness.runner import why_not_here
    from verikern.conformance.harness.suite import matching

    reasons = [why_not_here(kernel) for kernel in matching([backend])]
    if all(reasons) and f"--require={backend}" not in "=".join(session.posargs):
        session.skip(next(iter(reasons), "it has no kernels"))
    session.run(_beside_python("verikern"), "conform", backend, *session.posargs)


@nox.session
def sanitizers(session: nox.Session) -> None:
    """Runs each C++ tier's conformance under ASan and UBSan."""
    _pytest(session, SANITIZERS)


@nox.session
def older_cpus(session: nox.Session) -> None:
    """Runs a few cases of each op under qemu, as CPUs with fewer instructions."""
    _pytest(session, OLDER_CPUS)


@nox.session
def arm(session: nox.Session) -> None:
    """Cross-compiles the Arm kernels, and runs conformance and a model under qemu."""
    session.run(sys.executable, "tests/arm/guest.py")
    _pytest(session, "tests/arm")


@nox.session
def wheel(session: nox.Session) -> None:
    """Builds a manylinux wheel with every tier of this architecture, in dist/ or a given folder."""
    with tempfile.TemporaryDirectory() as folder:
        _module(session, "build", f"--outdir={folder}")  # by way of an sdist, so from a clean tree
        (built,) = Path(folder).glob("*.whl")
        if missing := json.loads(zipfile.Path(built, BUILD_REPORT).read_bytes()):
            session.error(f"these tiers were not built: {missing}")
        session.env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # for patchelf
        _module(session, "auditwheel", "repair", str(built), "-w", *session.posargs or ["dist"])


@nox.session
def evidence(session: nox.Session) -> None:
    """Records conformance on this machine and on its emulators, and rewrites the support table."""
    from verikern.ops.catalog import describe

    conform, runs = (_beside_python("verikern"), "conform"), ROOT / "registry/runs"
    cpu = describe()  # virtual machines give several generations one name
    name = re.sub(r"\W+", "-", f"{cpu.name} {len(cpu.features)} features".lower())
    session.run(*conform, f"--record={runs / name}.json")
    interpreted = "triton_interpreter", f"--record={runs}/triton.json"
    session.run(*conform, *interpreted, env={"TRITON_INTERPRET": "1"})
    session.env["VERIKERN_RECORD_INTO"] = str(runs)
    _pytest(session, "tests/accelerated", "-k", RECORDING)
    arm(session)
    session.run(sys.executable, "docs/support_table.py")


@nox.session
def mutants(session: nox.Session) -> None:
    """Runs the default sample on kernels whose source has one seeded change each."""
    session.run(sys.executable, "tests/mutants/run.py", *session.posargs)


@nox.session
def coverage(session: nox.Session) -> None:
    """Lists the lines of C++ that `verikern conform --all` does not reach."""
    session.run(sys.executable, "tests/mutants/unreached.py", *session.posargs)


@nox.session(venv_backend="venv", reuse_venv=True)
def lowest(session: nox.Session) -> None:
    """Runs the quick tests on the lowest versions that pyproject.toml allows."""
    project = nox.project.load_toml(ROOT / "pyproject.toml")["project"]
    extras = project["optional-dependencies"]

    def pinned(*requirements: str) -> list[str]:
        return [re.sub(r">=([^,]+).*", r"==\1", one) for one in requirements]

    tools = [one for one in extras["dev"] if not one.startswith("verikern")]
    pins = pinned(*project["dependencies"], *extras["gpu"], *extras["serve"])
    pytest = "pytest", "-n", "auto", "-m", "not slow", *session.posargs
    session.install("-e", ".", *pins, *tools)
    session.run(*pytest, "--ignore=tests/diffusion")
    session.install(*pinned(*extras["diffusion"]))  # which raises some of the others
    session.run(*pytest, "tests/diffusion")


@nox.session(requires=[*nox.options.sessions, "sanitizers", "older_cpus"])
def full(session: nox.Session) -> None:
    """Runs the quick tier, the sanitizers and the older CPUs, then the other slow tests."""
    others = f"--deselect={SANITIZERS}", f"--deselect={OLDER_CPUS}", "--ignore=tests/arm"
    _pytest(session, "-m", "slow", *others)


def _beside_python(program: str) -> str:
    path = Path(sys.executable).with_name(program)
    return str(path) if path.exists() else program


def _pytest(session: nox.Session, *args: str) -> None:
    _module(session, "pytest", "-n", "auto", "--dist=worksteal", "-ra", *args, *session.posargs)


def _module(session: nox.Session, name: str, *args: str) -> None:
    session.run(sys.executable, "-m", name, *args)
