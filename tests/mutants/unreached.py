"""Prints the lines of the C++ kernels that conformance does not reach, by default with --all."""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from native import CSRC, TIER, NativeCopy

CONFORM = Path(__file__).parents[1] / "accelerated/cpu/conform_library.py"


def counts_in(work):
    """For each line that has code, of all its instances together."""
    counts = Counter()
    for notes in work.glob("*.gcno"):
        output = subprocess.check_output(["gcov", "--json-format", "--stdout", notes], cwd=work)
        for file in json.loads(output)["files"]:
            if (path := Path(file["file"])).is_relative_to(work):
                own = CSRC / path.relative_to(work / "csrc")
                for line in file["lines"]:
                    counts[own, line["line_number"]] += line["count"]
    return counts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # Threads may lose each other's counts, but none that they lose makes a count 0.
        native = NativeCopy(work := Path(folder), "--coverage", "-fprofile-update=single")
        recipe = native.library([file for files, _ in native.units for file in files])
        arguments = recipe.folder, "", f"*/{TIER.name}", *(sys.argv[1:] or ["--all"])
        subprocess.run([sys.executable, CONFORM, *arguments], stdout=subprocess.DEVNULL, check=True)
        ours = native.kernel_lines()
        counts = {key: count for key, count in counts_in(work).items() if key[1] in ours[key[0]]}
    unreached = sorted(key for key, count in counts.items() if not count)
    for file, number in unreached:
        line = file.read_text().splitlines()[number - 1]
        print(f"{file.relative_to(CSRC)}:{number}: {line.strip()}")
    reached = len(counts) - len(unreached)
    print(f"{TIER.name}: {reached} of {len(counts)} lines, {reached / len(counts):.1%}")
