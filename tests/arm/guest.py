"""An Arm Python with verikern, for qemu. Run this to make it, or to rebuild verikern in it.

It needs Debian's g++-aarch64-linux-gnu, mmdebstrap and qemu-user.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
HOME = Path(os.environ.get("VERIKERN_ARM_HOME") or ROOT / ".nox/arm")
SYSTEM, DEPENDENCIES, OURS = HOME / "system", HOME / "dependencies", HOME / "ours"
LIBRARY = OURS / "verikern/accelerated/cpu/lib/libverikern_cpu.so"
COMPILER, OBJDUMP = "aarch64-linux-gnu-g++", "aarch64-linux-gnu-objdump"
TORCH = "torch==2.13.0"
# qemu keeps a record of every page that was ever mapped, and the far cases map terabytes in all.
ADDRESSES = "64G"
# torch reads this file, and the host's would describe an x86.
CPUINFO = "processor\t: {}\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU part\t: 0xd08\n\n"


def run_python(cpu, *arguments):
    """Returns what it printed."""
    qemu = (
        "qemu-aarch64",
        "-cpu",
        cpu,
        "-R",
        ADDRESSES,
        "-L",
        SYSTEM,
        SYSTEM / "usr/bin/python3",
        *arguments,
    )
    environment = {"PYTHONPATH": f"{OURS}:{DEPENDENCIES}", "OMP_NUM_THREADS": "1"}
    environment |= {"OMP_WAIT_POLICY": "passive", "HOME": str(HOME)}
    result = subprocess.run(qemu, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr
    return result.stdout


def _once(folder, make):
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=HOME) as work:
            make(made := Path(work, "made"))
            made.rename(folder)


def _extract_system(folder):
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    options = "--variant=extract", "--architectures=arm64", "--include=python3,libstdc++6"
    archive = subprocess.check_output(["mmdebstrap", *options, release, "-"])
    folder.mkdir()  # by us, so that its files are ours whoever mmdebstrap ran as
    subprocess.run(["tar", "-x", "--exclude=./dev", "-C", folder], input=archive, check=True)
    (folder / "proc").mkdir(exist_ok=True)
    (folder / "proc/cpuinfo").write_text("".join(map(CPUINFO.format, range(os.cpu_count()))))


def _pip(folder, *arguments, **environment):
    command = sys.executable, "-m", "pip", "install", "--quiet", f"--target={folder}", *arguments
    subprocess.run(command, env=os.environ | environment, check=True)


def _install_dependencies(folder):
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    version = (SYSTEM / "usr/bin/python3").resolve().name.removeprefix("python")
    tags = "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 35))
    options = [f"--python-version={version}", *(f"--platform={tag}_aarch64" for tag in tags)]
    if index := os.environ.get("TORCH_INDEX_URL"):
        options.append(f"--extra-index-url={index}")
    _pip(folder, "--only-binary=:all:", *options, TORCH, *needed)


if __name__ == "__main__":
    if missing := [
        name for name in (COMPILER, "mmdebstrap", "qemu-aarch64") if not shutil.which(name)
    ]:
        sys.exit(f"{', '.join(missing)} not found. {__doc__.splitlines()[-1]}")
    HOME.mkdir(parents=True, exist_ok=True)
    _once(SYSTEM, _extract_system)
    _once(DEPENDENCIES, _install_dependencies)
    for earlier in (OURS, *ROOT.glob("build/lib.linux-aarch64*")):
        shutil.rmtree(earlier, ignore_errors=True)
    cross = {"CXX": COMPILER, "CUDACXX": "false", "_PYTHON_HOST_PLATFORM": "linux-aarch64"}
    _pip(OURS, "--no-deps", ROOT, **cross)
