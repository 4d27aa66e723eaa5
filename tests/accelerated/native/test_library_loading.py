"""A library that is missing, stale or damaged is never called, and the reason is kept."""

import ctypes
import json
import platform
import shutil
import subprocess
import sys

import pytest
import torch

import verikern as vk
from verikern.accelerated.cpu import device
from verikern.accelerated.native import build, library
from verikern.ops import catalog

WEIGHT = torch.eye(8, dtype=torch.bfloat16)


@pytest.fixture
def copy(tmp_path):
    return build.CpuRecipe(shutil.copytree(build.CPU.folder, tmp_path / "lib"))


@pytest.fixture
def assert_falls_back(monkeypatch):
    def check(recipe, why):
        loaded = library.Library(recipe)
        assert loaded.dll is None
        monkeypatch.setattr(library, "installed", lambda _: loaded)
        monkeypatch.setattr(catalog, "describe", lambda _=None: device.describe_cpu())
        assert torch.equal(vk.Linear(WEIGHT)(WEIGHT), WEIGHT)
        assert vk.PagedKVCache(1, 16, 1, 8).backend == "reference"
        (notice,) = vk.notices()
        assert why in notice and "reinstall verikern" in notice
        with pytest.raises(vk.UnsupportedError, match=why):
            vk.Linear(WEIGHT, backend="portable")

    return check


def test_an_intact_copy_loads(copy):
    assert library.Library(copy).dll is not None


def test_a_missing_folder(tmp_path, assert_falls_back):
    assert_falls_back(build.CpuRecipe(tmp_path / "nothing"), "did not load")


@pytest.mark.parametrize("name", ["library", "report"])
def test_a_damaged_file(copy, name, assert_falls_back):
    getattr(copy, name).write_text("{")
    assert_falls_back(copy, "did not load")


def test_a_library_older_than_a_header(copy, tmp_path, assert_falls_back):
    copy.csrc = shutil.copytree(copy.csrc, tmp_path / "csrc")
    assert library.Library(copy).dll is not None
    with (copy.csrc / "core/tile.h").open("a") as header:
        header.write("\n")
    assert_falls_back(copy, "older than its sources")


@pytest.mark.parametrize(
    ("compiler", "why"), [("no-such-compiler", "was found"), ("false", "could not build it")]
)
def test_a_build_without_a_working_compiler(copy, monkeypatch, assert_falls_back, compiler, why):
    monkeypatch.setenv("CXX", compiler)
    copy.build()
    assert not copy.library.exists()
    assert_falls_back(copy, why)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is x86's")
@pytest.mark.parametrize(
    ("flag", "why"), [("-mamx-unheard-of", "amx-unheard-of"), ("-Wa,-march=core2", "tilerelease")]
)
def test_a_compiler_or_an_assembler_without_amx_leaves_it_out(tmp_path, flag, why):
    build.CpuRecipe(tmp_path, [tier for tier in build.TIERS if tier.name == "amx"], [flag]).build()
    reason = json.loads((tmp_path / build.CPU.report.name).read_text())["amx"]
    assert "could not build it" in reason
    assert why in reason or "-mamx-tile" in reason


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="asks Linux on x86-64"
)
def test_amx_is_described_only_if_linux_permits_its_tiles():
    arch_prctl, get_permitted, tile_data = 158, 0x1022, 18
    described = "amx_tile" in device.describe_cpu().features
    permitted = ctypes.c_uint64()
    ctypes.CDLL(None).syscall(arch_prctl, get_permitted, ctypes.byref(permitted))
    assert described == device._request_amx() == bool(permitted.value >> tile_data & 1)


def test_an_error_in_our_own_code_fails_the_build(tmp_path):
    broken = build.TIERS[0]._replace(header="isa/no_such_header.h")
    with pytest.raises(subprocess.CalledProcessError):
        build.CpuRecipe(tmp_path, [broken], ["-fsyntax-only"]).build()
