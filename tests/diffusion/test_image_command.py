"""`verikern image` on tiny saved pipelines, and what it refuses before loading one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import verikern as vk
from verikern.cli.main import main

diffusers = pytest.importorskip("diffusers")

from PIL import Image  # noqa: E402
from tiny_pipelines import KINDS, edit_index, load  # noqa: E402

SIZE = "--height", 16, "--width", 32


@pytest.fixture
def image(capfd, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and returns its stdout and stderr."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")

    def call(folder, *flags, prompt="7", code=0):
        capfd.readouterr()
        assert main(["image", *map(str, ("--model", folder, "--prompt", prompt, *flags))]) == code
        return capfd.readouterr()

    return call


@pytest.fixture
def refusal(image, monkeypatch, tmp_path):
    """The one line with which the command refuses, having loaded and written nothing."""

    def call(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(diffusers.DiffusionPipeline, "from_pretrained", None)
            out, err = image(*arguments, code=1, **options)
        assert (out, list((tmp_path / "cwd").iterdir())) == ("", [])
        (line,) = err.splitlines()
        return line

    return call


@pytest.fixture
def dit(saved, tmp_path):
    """A copy, to damage."""
    return shutil.copytree(saved("dit"), tmp_path / "dit")


@pytest.mark.parametrize("kind", KINDS)
def test_it_writes_the_pipelines_own_image_and_shows_progress(saved, image, kind):
    flags = () if kind == "dit" else SIZE
    out, err = image(saved(kind), "-o", "a.png", "--steps=2", "--seed=3", *flags, prompt="Goldfish")
    assert out == "a.png\n"
    assert "Denoising: 100%" in err
    assert err.endswith("steps: 2 computed, 0 skipped; seed: 3\n")
    text = {"prompt": "Goldfish", "height": 16, "width": 32}
    (expected,) = load(saved(kind))(
        **{"class_labels": [1]} if kind == "dit" else text,
        num_inference_steps=2,
        generator=torch.Generator().manual_seed(3),
    ).images
    with Image.open("a.png") as written:
        assert (written.size, written.tobytes()) == (expected.size, expected.tobytes())


@pytest.mark.parametrize(
    ("variable", "flags", "cached"),
    [("0", ["--cache-dit"], True), ("1", [], True), ("1", ["--no-cache-dit"], False)],
)
def test_json_reports_the_skipped_steps(saved, image, monkeypatch, variable, flags, cached):
    monkeypatch.setenv("VERIKERN_CACHE_DIT", variable)
    report = json.loads(image(saved("dit"), "--json", "--steps=40", "--seed=0", *flags).out)
    assert (report["output"], report["width"], report["cache_dit"]) == ("out.png", 16, cached)
    assert report["computed_steps"] + report["skipped_steps"] == 40
    assert (report["skipped_steps"] > 0) == cached


@pytest.mark.slow
def test_a_negative_prompt_gets_its_own_cache(saved, image):
    guided = "--negative-prompt=fog", "--true-cfg-scale=3"
    out, _ = image(
        saved("flux"), "--json", "--cache-dit", "--seed=0", "--steps=200", *guided, *SIZE
    )
    assert json.loads(out)["skipped_steps"] > 0
    assert vk.notices() == []


def test_qwen_image_without_a_negative_prompt_has_one_cache(saved, image):
    """The stage would refuse two."""
    out, _ = image(saved("qwen"), "--json", "--cache-dit", "--seed=0", "--steps=4", *SIZE)
    assert json.loads(out)["cache_dit"]
    assert vk.notices() == []


def test_only_a_file_that_was_named_is_replaced(saved, image):
    def draw(seed, *flags):
        path = Path(image(saved("dit"), "--steps=1", "--seed", seed, *flags).out.strip())
        return path.name, path.read_bytes()

    os.symlink("elsewhere.png", "out-2.png")
    drawn = dict([draw(1), draw(2)])
    assert list(drawn) == ["out.png", "out-3.png"]
    assert Path("out.png").read_bytes() == drawn["out.png"] != drawn["out-3.png"]
    assert draw(2, "-o", "out.png") == ("out.png", drawn["out-3.png"])
    assert sorted(os.listdir()) == ["out-2.png", "out-3.png", "out.png"]


def test_a_scale_that_has_no_effect_is_warned_of(saved, image):
    _, err = image(saved("flux"), "--steps=1", "--true-cfg-scale=3", *SIZE)
    assert "--true-cfg-scale has no effect without --negative-prompt" in err


def test_an_overflow_is_an_error_and_not_a_black_image(dit, image):
    pipeline = load(dit)
    pipeline.transformer.proj_out_2.bias.data = torch.full((32,), 1e6)
    pipeline.save_pretrained(dit := dit.with_name("overflowing"))
    out, err = image(dit, "--steps=1", "--dtype=float16", code=1)
    assert "the image is NaN" in err and "--dtype bfloat16" in err
    assert (out, os.listdir()) == ("", [])


def test_an_image_too_large_for_memory_is_a_short_error(saved, image):
    _, err = image(saved("flux"), "--device=cpu", "--height", 2**28, "--width", 2**28, code=1)
    assert err.endswith("cpu ran out of memory; try a smaller image\n")


@pytest.mark.slow
def test_a_process_runs_a_cached_hub_model_offline_and_prints_only_its_result(saved, tmp_path):
    repository, revision = tmp_path / "hub/models--some--dit", "0" * 40
    shutil.copytree(saved("dit"), repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    script = "import sys, verikern.cli.main as m; sys.exit(m.main())"
    flags = "--model=some/dit", "--prompt=1", "--steps=2", "--cache-dit"
    offline = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    command = sys.executable, "-c", script, "image", *flags
    out = subprocess.check_output(command, cwd=tmp_path, env=os.environ | offline, text=True)
    assert out == "out.png\n"
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_graphs_turn_the_cache_off_and_say_so_once(saved, image):
    _, err = image(saved("dit"), "--steps=2", "--cache-dit", "--breakable-cuda-graph")
    assert err.count("Cache-DiT was requested but is disabled because breakable CUDA graphs") == 1


def test_the_dtype_defaults_to_the_saved_one(saved, tmp_path):
    from verikern.diffusion.saved import SavedPipeline

    load(saved("dit")).to(torch.bfloat16).save_pretrained(tmp_path)
    for asked, dtype in [(None, torch.bfloat16), (torch.float32, torch.float32)]:
        pipeline = SavedPipeline(str(tmp_path)).load(torch.device("cpu"), asked)
        assert pipeline.transformer.dtype == dtype


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("dit", ["-o", "no/such/a.png"], "cannot write no/such/a.png: No such file"),
        ("dit", ["-o", "a" * 300 + ".png"], "File name too long"),
        ("dit", ["-o", "a.txt"], "cannot write a.txt: it must end in .png"),
        ("dit", ["--prompt", "a red fox"], "from 0 to 999, or a name such as 'goldfish'"),
        ("dit", ["--prompt", "1000"], "from 0 to 999"),
        ("dit", ["--height", 16], "DiTPipeline does not take --height"),
        ("dit", ["--steps", 0], "--num-inference-steps must be at least 1"),
        ("dit", ["--guidance-scale", "nan"], "must be finite"),
        ("dit", ["--seed=-1"], "--seed must be from 0"),
        ("dit", ["--device", "tpu"], "unknown device 'tpu'"),
        ("dit", ["--device", "cuda:99"], "there is no cuda:99 here"),
        ("flux", ["--prompt", " "], "the prompt is empty"),
        ("flux", ["--width", 20], "multiple of 16"),
        ("flux", ["--negative-prompt", "fog"], "unless --true-cfg-scale is above 1"),
    ],
)
def test_a_bad_flag_is_refused_early(saved, refusal, kind, flags, message):
    assert message in refusal(saved(kind), *flags)


def test_a_refusal_keeps_an_existing_output(saved, refusal, tmp_path):
    (tmp_path / "old.png").write_bytes(b"old")
    refusal(saved("dit"), "-o", tmp_path / "old.png", "--steps", 0)
    assert (tmp_path / "old.png").read_bytes() == b"old"
    (tmp_path / "folder.png").mkdir()
    assert "Is a directory" in refusal(saved("dit"), "-o", tmp_path / "folder.png")


@pytest.mark.parametrize("package", ["diffusers", "cache-dit"])
def test_a_missing_extra_is_refused_early(saved, refusal, package, monkeypatch):
    folder = saved("dit")
    monkeypatch.setitem(sys.modules, package.replace("-", "_"), None)
    assert refusal(folder, "--cache-dit").endswith(
        f"{package} is not installed; install it with: pip install 'verikern[diffusion]'"
    )


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"_class_name": "StableDiffusionPipeline"}, "StableDiffusionPipeline is not a supported"),
        ({"_class_name": ["my_pipeline", "DiTPipeline"]}, "is not a supported pipeline"),
        ({"vae": ["my_vae", "Vae"]}, "own code is never run"),
    ],
)
def test_an_unsupported_pipeline_is_refused_early(dit, refusal, entries, message):
    edit_index(dit, **entries)
    assert message in refusal(dit)


def test_a_folder_that_is_no_pipeline_is_refused(dit, refusal):
    assert "has no model_index.json" in refusal(dit / "vae")
    assert "is not a folder or a Hub name" in refusal(dit / "absent")
    (dit / "model_index.json").write_text("{")
    assert "cut off or not JSON" in refusal(dit)


def test_pickles_code_and_cut_off_weights_are_refused(dit, refusal):
    weights = dit / "vae/diffusion_pytorch_model.safetensors"
    code, index = dit / "vae/diffusers.py", weights.with_suffix(".safetensors.index.json")
    code.touch()
    assert "own code is never run" in refusal(dit)
    code.unlink()
    index.write_text(json.dumps({"weight_map": {"weight": "shard.bin"}}))
    assert "pickled weights are never loaded" in refusal(dit)
    index.unlink()
    weights.write_bytes(weights.read_bytes()[:-8])
    assert "safetensors is cut off" in refusal(dit)
    weights.rename(weights.with_suffix(".bin"))
    assert "pickled weights are never loaded" in refusal(dit)


def test_the_names_are_there_without_importing_the_extra():
    script = (
        "import sys, verikern as vk; vk.diffusion.DenoisingStage; "
        "assert not {'diffusers', 'cache_dit'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
