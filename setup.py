"""Maps the root folders into the `verikern` package, and builds the native libraries."""

import runpy
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

FOLDERS = [
    "reference",
    "registry",
    "accelerated",
    "ops",
    "conformance",
    "diffusion",
    "integrations",
    "engine",
    "bench",
    "server",
    "cli",
]
PACKAGE_DIR = {"verikern": "api"} | {f"verikern.{folder}": folder for folder in FOLDERS}
SUBPACKAGES = [f"verikern.{folder}.{sub}" for folder in FOLDERS for sub in find_packages(folder)]


class BuildNative(build_ext):
    """Builds plain shared libraries, which need neither Python's headers nor torch."""

    def run(self):
        root = Path() if self.inplace else Path(self.build_lib, "verikern")
        for name, recipe in runpy.run_path("accelerated/native/build.py")["RECIPES"].items():
            recipe(root / "accelerated" / name / "lib").build()

    def get_outputs(self):
        return []

    def get_output_mapping(self):
        return {}


class ForAnyPython(bdist_wheel):
    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


if __name__ == "__main__":  # noxfile.py reads PACKAGE_DIR
    setup(
        packages=[*PACKAGE_DIR, *SUBPACKAGES],
        package_dir=PACKAGE_DIR,
        include_package_data=False,
        package_data={
            "verikern": ["py.typed"],
            "verikern.registry": ["runs/*.json"],
            "verikern.bench": ["prose.txt"],
            "verikern.engine.loading": ["calibration.txt"],
            "verikern.engine.quantizing": ["text/*"],
            # The loader reads the argument structs from the sources, and checks their hash.
            "verikern.accelerated.cpu": ["csrc/*.h", "csrc/*.cpp", "csrc/*/*.h"],
            "verikern.accelerated.cuda": ["csrc/*"],
        },
        ext_modules=[Extension("verikern.accelerated.cpu.native", sources=[])],
        cmdclass={"build_ext": BuildNative, "bdist_wheel": ForAnyPython},
    )
