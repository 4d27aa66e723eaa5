"""The tile model faults where the hardware would."""

import struct
import subprocess

import pytest
from other_builds import compile_for_avx512

pytestmark = pytest.mark.slow

# Reads a configuration, then does what each letter of its argument says.
PROGRAM = """
#include "instruction_models.h"
int main(int, char** argv) {
  char config[64], data[1024] = {};
  if (std::fread(config, sizeof(config), 1, stdin) != 1) return 2;
  for (const char* step = argv[1]; *step; ++step) {
    if (*step == 'c') model::tiles.configure(config);
    if (*step == 'r') model::tiles.release();
    if (*step == 'l') model::tiles.load(1, data, 64);
    if (*step == 'm') model::tiles.multiply(model::Product::kBf16, 0, 1, 2);
    if (*step == 't') model::tiles.multiply(model::Product::kBf16, 0, 1, 1);
  }
}
"""


def config(palette=1, reserved=0, rows=(16, 16, 16), row_bytes=(64, 64, 64)):
    padded = ((*sizes, *[0] * (16 - len(sizes))) for sizes in (row_bytes, rows))
    return struct.pack("<BxB13x16H16B", palette, reserved, *(n for sizes in padded for n in sizes))


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    source = tmp_path_factory.mktemp("model") / "program.cpp"
    source.write_text(PROGRAM)
    return compile_for_avx512(source, source.with_suffix(""))


@pytest.mark.parametrize(
    ("steps", "changes", "fault"),
    [
        ("clmr", {}, ""),
        ("clmr", {"rows": (16, 16, 8), "row_bytes": (64, 32, 64)}, ""),
        ("l", {}, "without a configuration"),
        ("crm", {}, "without a configuration"),
        ("cl", {"palette": 0}, "without a configuration"),
        ("c", {"palette": 2}, "no such palette"),
        ("c", {"reserved": 1}, "reserved byte"),
        ("c", {"rows": (17, 16, 16)}, "too large"),
        ("c", {"row_bytes": (68, 64, 64)}, "too large"),
        ("c", {"rows": (16, 16)}, "not both"),
        ("c", {"rows": (16,) * 9, "row_bytes": (64,) * 9}, "beyond the palette"),
        ("cm", {"rows": (16, 16), "row_bytes": (64, 64)}, "not configured"),
        ("cl", {"row_bytes": (64, 62, 64)}, "not whole lanes"),
        ("cm", {"rows": (16, 16, 8)}, "do not match"),
        ("cm", {"rows": (8, 16, 16)}, "do not match"),
        ("cm", {"row_bytes": (32, 64, 64)}, "do not match"),
        ("ct", {}, "named twice"),
    ],
)
def test_what_faults(program, steps, changes, fault):
    result = subprocess.run([program, steps], input=config(**changes), capture_output=True)
    assert result.returncode == bool(fault)
    assert fault in result.stderr.decode()
