"""Compiles a grammar once in a process of its own, which may be killed or crash.

llguidance limits most of its work. But a long chain of rules overflows its stack, and some large
grammars take minutes, in native code that cannot be interrupted.
"""

import subprocess
import sys
from pathlib import Path

import llguidance

from ...registry import UnsupportedError

SECONDS = 3
#: Less than any of our threads has left, so that what passes here fits there.
_STACK_BYTES = 3 << 19

# It loads only llguidance's native module, and so starts in about 10 ms.
_SCRIPT = """
import resource, sys, threading
sys.path.insert(0, sys.argv[1])
from _lib import LLMatcher
seconds, stack = map(int, sys.argv[2:])
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
threading.stack_size(stack)
lark = sys.stdin.buffer.read().decode()
threading.Thread(target=LLMatcher.validate_grammar, args=(lark,)).start()
"""


def try_compiling(lark: str, name: str) -> None:
    """Raises only if compiling is unsafe. An invalid grammar passes."""
    arguments = Path(llguidance.__file__).parent, SECONDS, _STACK_BYTES
    command = sys.executable, "-I", "-S", "-c", _SCRIPT, *map(str, arguments)
    trial = subprocess.run(command, input=lark.encode(), capture_output=True)
    if trial.returncode > 0:
        raise RuntimeError(f"llguidance did not start: {trial.stderr.decode(errors='replace')}")
    if trial.returncode:
        raise UnsupportedError(
            f"{name} is too complex: its rules or $refs lead hundreds deep, or compiling it "
            f"takes more than {SECONDS} seconds"
        )
