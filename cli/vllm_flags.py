"""What lets a command line that was written for vLLM be read."""

import difflib
import re
import sys
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from typing import Any

from ..engine.planning.vllm_arguments import HARMLESS, LACKING

_PREFIX = "vllm_"
#: The names of the flags that have no value.
_SWITCH = re.compile("(enable|disable|skip|trust|use|async|calculate)_.*|.*_only")
_SHORT = {
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "enable_expert_parallel": "-ep",
    "optimization_level": "-O",
}


class Parser(ArgumentParser):
    """Takes --max_model_len for --max-model-len, and suggests a flag for a near miss."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        for index, word in enumerate(words[: [*words, "--"].index("--")]):
            name, *value = word.partition("=")
            if (flag := name.replace("_", "-")) in self._option_string_actions and "--" in name:
                words[index] = "".join([flag, *value])
        parsed, rest = super().parse_known_args(words, namespace)
        if unknown := [word.partition("=")[0] for word in rest if word.startswith("--")]:
            shown = [f for f, one in self._option_string_actions.items() if one.help != SUPPRESS]
            near = difflib.get_close_matches(unknown[0], shown, n=1, cutoff=0.8)
            hint = f"did you mean {near[0]}?" if near else "--help lists those that exist"
            self.error(f"there is no flag {unknown[0]}; {hint}")
        return parsed, rest


def add_vllm_flags(sub: ArgumentParser) -> None:
    """Hidden flags, so that each gets its own message and its value is not taken for the model."""
    for name in (*HARMLESS, *LACKING):
        if as_flag(name) not in sub._option_string_actions:
            sub.add_argument(
                *filter(None, (as_flag(name), _SHORT.get(name))),
                action=BooleanOptionalAction if _SWITCH.fullmatch(name) else "store",
                dest=_PREFIX + name,
                default=SUPPRESS,
                help=SUPPRESS,
            )


def vllm_flags(args: Namespace) -> dict[str, Any]:
    """Those of them that were given, by their names in Python."""
    return {k.removeprefix(_PREFIX): v for k, v in vars(args).items() if k.startswith(_PREFIX)}


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
