"""The tokens that a model is calibrated on."""

import json
from pathlib import Path

from ..text.prompts import PromptEncoder

#: In tokens.
WINDOW, MOST_WINDOWS = 512, 128
_MOST_CHARACTERS = 16 * WINDOW * MOST_WINDOWS
# These texts are model-written, and share nothing with the one that quality is measured on.
_OURS = Path(__file__).with_name("text")
TEXTS = sorted(_OURS.glob("*.txt"))


def calibration_windows(prompts: PromptEncoder, text: Path | None) -> list[list[int]]:
    """Of `text`, or else of ours. Each starts as the model's prompts do."""
    tokenizer = prompts.tokenizer
    tokenizer.require()
    paths = [text] if text else TEXTS
    ids = tokenizer.encode("\n".join(map(_read, paths)), add_special_tokens=False)
    if len(ids) < WINDOW:
        raise ValueError(f"{text} has {len(ids)} tokens, and at least {WINDOW} are needed")
    bare, whole = (tokenizer.encode("a", add_special_tokens=added) for added in (False, True))
    start = whole[: whole.index(bare[0])]
    step = WINDOW - len(start)
    windows = [start + ids[first : first + step] for first in range(0, len(ids), step)]
    if not text and tokenizer.require().templates:
        for chat in json.loads(_read(_OURS / "chats.json")):
            rendered = prompts.template.render(chat, {"add_generation_prompt": False})
            windows.append(prompts.template.encode(rendered)[:WINDOW])
    if (highest := max(map(max, windows))) >= prompts.vocab_size:
        raise ValueError(f"the tokenizer gives the id {highest}, which the model does not have")
    return windows[:MOST_WINDOWS]


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(_MOST_CHARACTERS)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
