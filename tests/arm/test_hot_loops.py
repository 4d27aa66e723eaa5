"""The Arm machine code has the intended instructions, and keeps its sums in registers."""

import re
import subprocess

import guest
import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not guest.LIBRARY.exists(), reason="run `nox -s arm`"),
]

TILE, STREAM, BLOCKS = "{}.*::multiply_tile<", "{}.*::stream<", "BlockProduct.*{}.*::(few<|many)"
#: A tier, its functions, and the instructions of which each must have a loop.
HOT = [
    ("neon", TILE.format("(Bf16|Fp16|Fp8)Step"), "fmla"),
    ("neon", STREAM.format("(Bf16|Fp16|Fp8)Step"), "fmla"),
    ("neon", TILE.format("Int8Step"), "smull"),
    ("neon", STREAM.format("Int8Step"), "smull"),
    ("neon", BLOCKS.format(", (15|31|63)>"), "mla"),
    ("neon", BLOCKS.format(", 255>"), "smull"),
    ("neon", "::(score_keys|add_values)<", "fmla"),
    ("neon", "::(score_key_codes|add_value_codes)<", "smlal"),
    ("neon_dot", TILE.format(""), "sdot"),
    ("neon_dot", STREAM.format(""), "sdot"),
    ("neon_dot", BLOCKS.format(""), "sdot"),
    ("neon_i8mm", TILE.format("") + "(?!1,)", "usmmla"),
    ("neon_i8mm", STREAM.format(""), "usdot"),
    ("neon_i8mm", "BlockProduct.*::few<1>", "usdot"),
    ("neon_i8mm", "BlockProduct.*::(few<[2-9]|many)", "usmmla"),
    ("neon_bf16", TILE.format(""), "bfdot"),
    ("neon_bf16", STREAM.format(""), "bfdot"),
]
SPILL = re.compile(r"st(?:r|ur|p)\s+q\d+, .*\[(?:sp|x29)")


@pytest.fixture(scope="module")
def functions():
    """Each one's instructions, by their addresses."""
    command = guest.OBJDUMP, "--disassemble", "--demangle", "--no-show-raw-insn", guest.LIBRARY
    parts = re.split(r"\n\w+ <(.*)>:\n", subprocess.check_output(command, text=True))[1:]
    return {
        name: {int(at, 16): text for at, text in re.findall(r"^ +(\w+):\t(.*)", body, re.MULTILINE)}
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    }


def following(code, at):
    name = code[at].partition("\t")[0]
    if re.fullmatch(r"b|b\.\w+|[ct]bn?z", name):
        yield int(re.search(r"(\w+) <", code[at])[1], 16)
    if name not in ("b", "ret"):
        yield at + 4


def shortest_cycle(code, start):
    """Its addresses; none if `start` is in no loop."""
    before, queue = {}, [start]
    for at in queue:
        for after in following(code, at):
            if after in code and after not in before:
                before[after] = at
                queue.append(after)
    cycle = [start] if start in before else []
    while cycle and before[cycle[-1]] != start:
        cycle.append(before[cycle[-1]])
    return cycle


def hot_loop(code, instruction):
    """Of the innermost loops around it, the one that has it most often."""
    places, loops = {at for at in code if code[at].startswith(f"{instruction}\t")}, [[]]
    while unseen := places.difference(*loops):
        loops.append(shortest_cycle(code, start := min(unseen)))
        places -= set() if loops[-1] else {start}
    return [code[at] for at in max(loops, key=lambda loop: len(places.intersection(loop)))]


def spills(loop):
    return list(filter(SPILL.match, loop))


@pytest.mark.parametrize(("tier", "pattern", "instruction"), HOT)
def test_a_hot_loop_has_its_instruction_and_no_spill(functions, tier, pattern, instruction):
    own = [name for name in functions if re.match(rf"(void )?vk::{tier}\b(?=.*{pattern})", name)]
    loops = {name: hot_loop(functions[name], instruction) for name in own}
    assert own and [name for name in own if not loops[name]] == []
    assert {name: found for name in own if (found := spills(loops[name]))} == {}


def test_a_spill_is_seen_only_in_the_innermost_loop():
    texts = "str\tq1, [sp]", "fmla\tv0.4s", "stp\tq2, q3, [sp]", "b.ne\t4 <f>", "cbnz\tx0, 0 <f>"
    assert spills(hot_loop({4 * i: text for i, text in enumerate(texts)}, "fmla")) == [texts[2]]
