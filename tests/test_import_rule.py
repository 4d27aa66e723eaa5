"""Each folder imports only those below it, and only by relative imports."""

import ast
import runpy
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = runpy.run_path(str(ROOT / "setup.py"))["FOLDERS"]

OPS = {"reference", "registry", "accelerated", "ops"}
ENGINE = OPS | {"engine", "conformance.shadow"}
EVERYTHING = set(FOLDERS)
MAY_IMPORT = {
    "reference": set(),
    "registry": set(),
    "accelerated": {"reference", "registry"},
    "ops": OPS,
    "conformance": OPS,
    "engine": ENGINE,
    "diffusion": OPS | {"engine.checkpoint.source"},
    "integrations": OPS,
    "bench": ENGINE,
    "server": ENGINE,
    "cli": EVERYTHING,
    "api": EVERYTHING | {"events", "plugin"},
}


def violations(path, source):
    """`path` is relative to the root."""
    folder = path.parts[0]
    package = ".".join(["verikern", *path.parent.parts[folder == "api" :]])
    allowed = tuple(f"verikern.{name}." for name in {folder, *MAY_IMPORT[folder]})
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
            yield from (name for name in names if not f"{name}.".startswith(allowed))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if hasattr(node, "module") else [a.name for a in node.names]
            ours = {"verikern", *MAY_IMPORT}
            yield from (name for name in names if name.partition(".")[0] in ours)


@pytest.mark.parametrize("folder", [*FOLDERS, "api"])
def test_a_folder_keeps_the_rule(folder):
    paths = [path.relative_to(ROOT) for path in (ROOT / folder).rglob("*.py")]
    assert paths
    found = {str(path): list(violations(path, (ROOT / path).read_text("utf-8"))) for path in paths}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("reference/a.py", "from ..registry import Kernel"),
        ("registry/a.py", "from .. import reference"),
        ("accelerated/cpu/a.py", "def f():\n    from ...ops.catalog import select"),
        ("engine/a.py", "from ..conformance import runner"),
        ("ops/a.py", "from verikern.registry import Kernel"),
        ("ops/a.py", "import verikern"),
        ("ops/a.py", "import registry.kernel"),
    ],
)
def test_a_breach_is_found(path, source):
    assert len(list(violations(Path(path), source))) == 1


ROOMS = [path.name for path in (ROOT / "engine").iterdir() if (path / "__init__.py").exists()]
MACHINERY = {"block", "param", "parts", "rotary", "split", "vocabulary"}
KINDS = {
    f"blocks.{p.stem}" for p in (ROOT / "engine/blocks").glob("*.py") if p.stem not in MACHINERY
}
FAMILIES = {f"models.{path.stem}" for path in (ROOT / "engine/models").glob("*.py")}
STRANGERS = {
    "models": {"checkpoint.files", "checkpoint.checkpoint", "planning", "runtime"},
    "blocks": {"checkpoint", "models", "planning", "runtime"},
    "checkpoint": {"blocks", "models"},
    "cache": {"blocks", "models"},
    "text": {"blocks", "models"},
}


@pytest.mark.parametrize("room", ROOMS)
def test_the_engines_rooms_keep_to_their_jobs(room):
    strangers = tuple(f"verikern.engine.{name}." for name in STRANGERS.get(room, KINDS | FAMILIES))
    for path in (ROOT / "engine" / room).rglob("*.py"):
        package = ".".join(["verikern", *path.relative_to(ROOT).parent.parts])
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                module = resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{module}.{alias.name}." for alias in node.names]
                assert not [name for name in names if name.startswith(strangers)], path
