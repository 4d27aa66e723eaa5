"""Backends from other packages, found through their entry points."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import generate, random_ids

import verikern as vk
from verikern.cli.main import main
from verikern.ops import catalog
from verikern.reference.ops.rms_norm import RmsNormSpec
from verikern.registry import plugins

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/numpy_backend"
SOURCE = (EXAMPLE / "verikern_numpy.py").read_text()
SPEC = RmsNormSpec(8, 1e-6, torch.bfloat16)
VERIKERN = sys.executable, "-c", "import sys, verikern.cli.main as m; sys.exit(m.main())"

# Wrong in the one layer that has this down projection, in whichever process it is loaded.
PLANTED = """
import torch, verikern as vk
from verikern.plugin import ExpertsKernel

class Experts(ExpertsKernel):
    def load(self, expert, part, weight):
        if part == "down" and weight[0, :8].tolist() == {marker}:
            weight = weight.clone()
            weight[:, -32:] = 0
        super().load(expert, part, weight)

KERNELS = [vk.Kernel("experts", "planted", "planted", Experts, evidence="hardware")]
"""

SHORT_TABLE = """
import verikern as vk
from verikern.plugin import RopeKernel

class Rope(RopeKernel):
    def bind(self, x, positions, *rest):
        return lambda: RopeKernel.bind(self, x, positions % 256, *rest)()

KERNELS = [vk.Kernel("rope", "short", "short", Rope, evidence="hardware")]
"""

# It knows nothing of masks.
SAMPLER = """
import copy, verikern as vk
from verikern.plugin import SampleKernel

class Sampler(SampleKernel):
    def sample(self, logits, rows):
        rows = [copy.copy(row) for row in rows]
        for row in rows:
            row.mask = None
        return super().sample(logits, rows)

KERNELS = [vk.Kernel("sample", "plain", "plain", Sampler, evidence="hardware")]
"""


def write_package(folder, name, source):
    """As an installer leaves it."""
    (folder / "a_plugin.py").write_text(source)
    (info := folder / "a_plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: a_plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[verikern.backends]\n{name} = a_plugin:KERNELS\n")


@pytest.fixture
def install(tmp_path, monkeypatch):
    def forget():
        plugins.installed.cache_clear()
        catalog.plugins.cache_clear()
        sys.modules.pop("a_plugin", None)

    def install(source, name="numpy"):
        write_package(tmp_path, name, source)
        monkeypatch.syspath_prepend(tmp_path)
        forget()

    yield install
    forget()


def printed(capsys, *args):
    assert main([*args, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_plugin_is_selected_explained_and_checked(install, tiny, capsys):
    install(SOURCE)
    assert catalog.select(SPEC).winner.name == "numpy"
    assert catalog.select(SPEC, backend="portable", or_below=True).winner.name == "portable"
    assert "use at most 8192" in str(catalog.select(RmsNormSpec(9000, 1, SPEC.dtype)).losers[0])
    assert printed(capsys, "info")["kernels"][0]["ops"] == ["rms_norm"]
    report = printed(capsys, "conform", "numpy", "--require", "numpy")
    assert [cell["status"] for cell in report["matrix"]] == ["passed", "passed", "refused"]

    llm = vk.LLM(tiny("dense"), backend="numpy", debug="shadow", max_model_len=64)
    generate(llm, [random_ids(5)], max_tokens=2)
    assert "rms_norm: numpy" in llm.explain() and llm.shadow_report().fault is None
    assert {s.op for s in llm.shadow_report().worst if s.kernel == "numpy"} == {"rms_norm"}
    assert vk.notices() == []


def test_a_sampler_that_knows_no_masks_conforms_and_follows_a_constraint(install, tiny):
    install(SAMPLER, "plain")
    assert main(["conform", "plain", "--require", "plain"]) == 0
    llm = vk.LLM(tiny("dense"), debug="shadow", max_model_len=64)
    [output] = generate(llm, ["a"], logprobs=1, structured_outputs={"regex": "[0-9]{4}"})
    assert re.fullmatch("[0-9]{4}", output.outputs[0].text)
    assert "sample: plain" in llm.explain() and llm.shadow_report().fault is None


def test_a_sampler_that_only_claims_to_read_masks_is_not_used(install):
    install(SAMPLER + "Sampler.reads_masks = True", "plain")
    assert catalog.select(vk.plugin.SampleSpec(300, torch.float32)).winner.name != "plain"
    assert "plain kernel for sample is not used" in vk.notices()[0]


def test_the_walk_through_gives_a_plugin_that_conforms_and_is_used(install):
    page = (ROOT / "docs/plugins.md").read_text()
    name = re.search(r'^(\w+) = "\w+:KERNELS"', page, re.MULTILINE)[1]
    install("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), name)
    commands = re.findall("^verikern (.*)", page, re.MULTILINE)
    assert [main(shlex.split(command)) for command in commands] == [0, 0]
    assert vk.Linear(torch.eye(2).bfloat16()).backend == name


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import no_such_library", "No module named 'no_such_library'"),
        ("raise SystemExit('no licence')", "no licence"),
        ("", "has no attribute 'KERNELS'"),
        ("KERNELS = [print]", "verikern.Kernel"),
        (SOURCE.replace('op="rms_norm"', 'op="norm"'), "there is no op 'norm'"),
        (SOURCE.replace('backend="numpy"', 'backend="avx2"'), "must be 'numpy'"),
        (SOURCE.replace('name="numpy"', 'name="avx2"'), "is taken"),
        (SOURCE.replace('"hardware"', '"plenty"'), "evidence"),
        (SOURCE.replace("(torch.bfloat16, torch.float16)", "[]"), "unhashable"),
    ],
    ids=lambda text: text[:30],
)
def test_a_broken_plugin_is_unavailable_with_its_error(install, tiny, capsys, source, error):
    install(source)
    assert catalog.select(SPEC).winner.name != "numpy"
    (notice,) = vk.notices()
    assert error in notice
    with pytest.raises(vk.UnsupportedError, match=re.escape(error)):
        vk.Linear(torch.eye(2), backend="numpy")
    assert error in printed(capsys, "info")["kernels"][0]["unavailable"]
    assert (
        error
        in printed(capsys, "explain", "--model", str(tiny("dense")))["broken_plugins"]["numpy"]
    )
    assert main(["conform", "numpy"]) == 1
    assert error in capsys.readouterr().err


def test_a_plugin_cannot_take_the_name_of_one_of_ours(install):
    install(SOURCE, name="portable")
    assert catalog.select(SPEC, backend="portable").winner in catalog.KERNELS
    assert catalog.plugins().errors == {"a_plugin:KERNELS": "the name 'portable' is taken"}


def test_a_misspelt_limit_sets_aside_only_its_kernel(install):
    install(SOURCE.replace('"width"', '"widht"'))
    assert "its limit on widht cannot be applied" in str(catalog.select(SPEC).losers[0])


def test_a_wrong_plugin_is_not_used_whatever_evidence_it_declares(install):
    assert 'evidence="hardware"' in SOURCE
    install(SOURCE.replace("np.square(y)", "np.abs(y)"))
    assert catalog.select(SPEC).winner.name != "numpy"
    (notice,) = vk.notices()
    assert "numpy kernel for rms_norm is not used: it failed its self-check" in notice
    with pytest.raises(vk.UnsupportedError, match="failed its self-check"):
        catalog.select(SPEC, backend="numpy")


def test_the_default_sample_fails_a_rope_that_wraps_at_position_256(install, capsys):
    install(SHORT_TABLE, "short")
    assert main(["conform", "short"]) == 1
    assert re.search(r"rope/short failed: .*\n.*first_position=", capsys.readouterr().out)


def run_with(folder, *args):
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "TMPDIR": str(folder)}
    return subprocess.run([*VERIKERN, *args], env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_example_installs_and_conforms(tmp_path):
    source, target = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "installed"
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, source
    subprocess.run(pip, check=True)
    result = run_with(target, "conform", "numpy", "--all", "--require", "numpy")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_the_docs_find_and_replay_a_fault_in_one_layer_of_a_real_model(tmp_path):
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    steps = re.findall(r"```sh\n +verikern (.*)\n", (ROOT / "docs/debugging.md").read_text())
    find, replay, compare, avoid = map(shlex.split, steps)
    with safe_open(hf_hub_download(find[2], "model.safetensors"), "pt") as file:
        marker = file.get_tensor("model.layers.17.mlp.down_proj.weight")[0, :8].tolist()
    write_package(tmp_path, "planted", PLANTED.format(marker=marker))

    log = run_with(tmp_path, *find).stderr
    assert "fault at step 1, layer 17, op experts (experts), kernel planted" in log
    assert re.findall(r"^ *(\S+) .*x!", log, re.MULTILINE) == ["17"]
    saved = re.search(r"--replay (\S+)", log)[1]
    replay, compare = ([saved if word == "FILE" else word for word in c] for c in (replay, compare))
    again = run_with(tmp_path, *replay)
    assert again.returncode == 1 and "experts/planted failed: row" in again.stdout
    assert run_with(tmp_path, *compare).returncode == 0
    assert "No fault was found." in run_with(tmp_path, *avoid).stderr
