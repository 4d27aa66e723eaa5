"""The chat's input line, and the private file that remembers it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus, is_done
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output

from .terminal import complain, remark

_FENCE = '"""'
KEYS = {
    "Enter": "send",
    "Alt-Enter": f"start a new line; so does Enter, in a message between {_FENCE} and {_FENCE}",
    "Up, Down": "recall what you typed before; Ctrl-R searches it",
    "Tab": "complete a command",
    "Ctrl-C": "stop an answer, or clear the line",
}


def messages(commands: Mapping[str, str], *, keeps_history: bool) -> Iterator[str]:
    """Each message that is typed or pasted, until Ctrl-D."""
    with create_app_session(output=create_output(always_prefer_tty=True)):
        session = PromptSession[str](
            [("bold", "> ")],
            placeholder=lambda: [("dim", "" if is_done() else "Send a message, or /help")],
            multiline=True,
            prompt_continuation="  ",
            key_bindings=_bindings(),
            completer=WordCompleter([*commands], meta_dict=commands, sentence=True),
            complete_while_typing=False,
            input_processors=[TabsProcessor(char1=" ", char2=" ")],
            enable_suspend=True,
            history=_history() if keeps_history else InMemoryHistory(),
        )
        while True:
            try:
                text = session.prompt()
            except KeyboardInterrupt:
                remark("Ctrl-D or /exit leaves.")
                continue
            except EOFError:
                return
            before, *parts = text.split(_FENCE)
            fenced = not before and len(parts) == 2 and not parts[1].strip()
            yield parts[0].strip("\n") if fenced else text


def history_file() -> Path:
    states = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(states, "verikern", "chat_history")


def _bindings() -> KeyBindings:
    keys, editing = KeyBindings(), has_focus(DEFAULT_BUFFER)

    @keys.add("enter", filter=editing)
    def send(event: KeyPressEvent) -> None:
        line = event.current_buffer
        if line.text.startswith(_FENCE) and line.text.count(_FENCE) == 1:
            line.insert_text("\n")
        else:
            line.validate_and_handle()

    @keys.add("escape", "enter", filter=editing)
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-c", filter=editing)
    def clear(event: KeyPressEvent) -> None:
        if event.current_buffer.text:
            event.current_buffer.reset()
        else:
            event.app.exit(exception=KeyboardInterrupt)

    return keys


def _history() -> History:
    try:
        _make_private(path := history_file())
    except OSError as error:
        complain(f"what you type will not be kept: {error}")
        return InMemoryHistory()
    return _PrivateHistory(path)


class _PrivateHistory(FileHistory):
    def store_string(self, string: str) -> None:
        if not string.startswith(" "):
            with suppress(OSError, UnicodeError):  # a full disk must not end the conversation
                _make_private(Path(os.fsdecode(self.filename)))  # it may have been deleted
                super().store_string(string)


def _make_private(path: Path) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.touch(0o600)
    path.chmod(0o600)
