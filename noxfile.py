"""The project's checks. Plain `nox` is the quick tier; `nox -s full` adds the slow tests.

Sessions run in the environment that nox was started from, so torch is installed once:
`pip install -e ".[dev]"`. Arguments after `--` go to pytest.
"""

import runpy
import sys
import tempfile
from pathlib import Path
from shutil import copytree, ignore_patterns

import nox

ROOT = Path(__file__).resolve().parent
CONFORMANCE = "tests/conformance"
NATIVE_SUFFIXES = (".h", ".cpp", ".cu", ".cuh")

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "conformance", "tests"]


@nox.session
def lint(session: nox.Session) -> None:
    """Runs ruff on the Python, and clang-format on the C++ and CUDA."""
    _module(session, "ruff", "check", ".")
    _module(session, "ruff", "format", "--check", ".")
    files = [path for folder in ("accelerated", "tests") for path in Path(folder).rglob("*")]
    native = sorted(str(path) for path in files if path.suffix in NATIVE_SUFFIXES)
    beside_python = Path(sys.executable).with_name("clang-format")
    clang_format = str(beside_python) if beside_python.exists() else "clang-format"
    session.run(clang_format, "--dry-run", "--Werror", *native, log=False)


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
def conformance(session: nox.Session) -> None:
    """Holds every kernel that this host can run to its op's record."""
    _pytest(session, "-m", "not slow", CONFORMANCE)


@nox.session
def tests(session: nox.Session) -> None:
    """Runs the other quick tests."""
    _pytest(session, "-m", "not slow", f"--ignore={CONFORMANCE}")


@nox.session(requires=nox.options.sessions)
def full(session: nox.Session) -> None:
    """Runs every other session, then the slow tests."""
    _pytest(session, "-m", "slow")


def _pytest(session: nox.Session, *args: str) -> None:
    _module(session, "pytest", "-n", "auto", "--dist=worksteal", "-ra", *args, *session.posargs)


def _module(session: nox.Session, name: str, *args: str) -> None:
    session.run(sys.executable, "-m", name, *args)
