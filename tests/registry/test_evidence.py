"""Evidence follows recorded runs, and lapses when a kernel's sources change."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from verikern.accelerated.native import build
from verikern.cli.main import main
from verikern.ops import catalog, definitions
from verikern.registry import AtMost, Kernel, evidence
from verikern.registry.evidence import described_evidence, evidence_of, load_runs
from verikern.registry.sources import source_hash, with_dependencies

OURS = {kernel.id: kernel for kernel in catalog.KERNELS}


class Idle(definitions.AddKernel):
    def bind(self, *arguments):
        return lambda: None


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """Runs conformance on a kernel made of three files, and returns it as a new process sees it."""
    (tmp_path / "kernel.py").write_text("from .helper import something\nfrom . import more\n")
    (tmp_path / "__init__.py").write_text("more = 2\n")
    (tmp_path / "helper.py").write_text("something = 1\n")
    sources = (tmp_path / "kernel.py",)
    kernel = Kernel("add", "portable", "trial", None, evidence=tmp_path, sources=sources)

    def record(name=None, *flags, factory=definitions.AddKernel):
        if name:
            monkeypatch.setattr(
                catalog, "KERNELS", (replace(kernel, factory=factory), *OURS.values())
            )
            main(["conform", "trial", f"--record={tmp_path / name}.json", *flags])
        evidence._runs_of.cache_clear()
        evidence._runs_in.cache_clear()
        return kernel

    return record


def test_it_is_the_best_recorded_run_unless_one_failed(recorded, capsys):
    assert evidence_of(recorded()) == "compiled only"
    assert described_evidence(recorded("a", "--emulator=a model")) == "emulated on a model"
    assert "(emulated)" in capsys.readouterr().out
    assert described_evidence(recorded("b")) == f"hardware on {catalog.describe().name}"
    assert evidence_of(recorded("c", factory=Idle)) == "failed"
    capsys.readouterr()
    main(["info", "--json"])
    (row,) = (
        row for row in json.loads(capsys.readouterr().out)["kernels"] if row["name"] == "trial"
    )
    assert row["evidence"] == "failed"


@pytest.mark.parametrize("name", ["kernel.py", "helper.py", "__init__.py"])
def test_it_lapses_when_a_source_changes(recorded, tmp_path, name):
    assert evidence_of(recorded("run")) == "hardware"
    with (tmp_path / name).open("a") as file:
        file.write("\n")
    assert evidence_of(recorded()) == "compiled only"


def test_it_does_not_hold_for_other_limits(recorded):
    assert evidence_of(replace(recorded("run"), limits=(AtMost("width", 9),))) == "compiled only"


def test_an_emulated_run_meets_no_requirement():
    assert main(["conform", "add/portable", "--require=portable"]) == 0
    assert main(["conform", "add/portable", "--require=portable", "--emulator=qemu"]) == 1


@pytest.mark.parametrize("flag", ["--case=*bf*", "--shard=1/2", "--record=/no/such/folder/x.json"])
def test_a_part_of_a_run_or_a_bad_path_is_refused_before_it_runs(tmp_path, capsys, flag):
    assert main(["conform", "add", f"--record={tmp_path / 'x.json'}", flag]) == 1
    out, err = capsys.readouterr()
    assert not out and "--record" in err and not list(tmp_path.iterdir())


def test_a_record_of_version_1_opens_and_others_are_refused(tmp_path):
    file = Path(__file__).with_name("evidence_v1.json")
    assert [(run.kernel, run.evidence) for run in load_runs(file)] == [("add/avx2", "hardware")]
    for text in (file.read_text().replace('"version": 1', '"version": 2'), "{", "[]"):
        (other := tmp_path / "other.json").write_text(text)
        with pytest.raises(ValueError, match=r"other\.json is not a record"):
            load_runs(other)


def test_none_of_ours_is_typed_in_and_every_kernel_file_counts_for_one():
    assert all(isinstance(kernel.evidence, Path) for kernel in OURS.values())
    counted = with_dependencies(file for kernel in OURS.values() for file in kernel.sources)
    triton = (build.ACCELERATED / "triton").rglob("*.py")
    files = {*build.CPU.sources(), *build.CUDA.sources()}
    files |= {file for file in triton if "@triton.jit" in file.read_text()}
    assert {file.name for file in files - counted} == {"ceiling.h"}  # which only measures speed


def test_a_kernel_depends_only_on_its_own_op_and_tier_and_not_on_where_it_is(tmp_path):
    names = {file.name for file in with_dependencies(OURS["rope/avx2"].sources)}
    assert names >= {"rope.h", "vec.h", "x86_integers.h", "rowwise.py", "build.py"}
    assert not names & {"neon.h", "avx512.h", "matmul.h", "attention.py"}
    moved = shutil.copytree(build.CPU.csrc, tmp_path / "csrc")
    assert source_hash([moved / "ops/rope.h"]) == source_hash([build.CPU.csrc / "ops/rope.h"])
