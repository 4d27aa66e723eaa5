"""A conversation as token ids. Only the chat template can write a control token."""

import contextlib
import functools
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tokenizers

from .reply.syntaxes import ALL_TAGS
from .template_time import in_time
from .tokenizer import Tokenizer, encoding

Message = Mapping[str, Any]

#: Clients cannot know these. They are digits, which pass through any filter or normalizer.
_QUOTE, _ALIAS, _OWN = (f"{secrets.randbelow(10**20):020}" for _ in range(3))
_OWNED = re.compile(_OWN + r"([0-9]{7})")
_QUOTED = re.compile(_QUOTE + r"([0-9]{7})")
_ALIASED = re.compile(f"<{_ALIAS}([0-9]+)>")
_EXCHANGES = "user assistant user", "system user", "user assistant tool"


class ChatTemplate:
    """Control tokens are the special ones, and added ones that mark a turn, a call or reasoning.

    Before the template runs, each spelling of one in its input has its first character quoted. What
    still spells one afterwards is the template's own.

    The tags of calls and reasoning are quoted only in tools' results and in the variables, as
    whoever writes a prompt may mean them.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @property
    def expected(self) -> bool:
        """Whether the model has a template, or may have one that could not be fetched."""
        tokenizer = self._tokenizer
        unknown = tokenizer.source.unreached("chat_template.jinja")
        return tokenizer.exists and bool(tokenizer.require().templates or unknown)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The prompt that asks for the assistant's turn, with the clients' spellings quoted."""
        template = self.source(variables)
        variables = {name: one for name, one in variables.items() if name != "chat_template"}
        controls, specials = self._controls, self._specials
        by_role = {"assistant": self._in_answers, "tool": controls}
        conversation = [
            _each_string(one, by_role.get(one["role"], self._of_turns).quote)
            for one in plain_messages(messages)
        ]
        variables = _each_string(variables, controls.quote)
        rendered = self._run(template, conversation, variables)
        blunt = _each_string([conversation, variables], specials.blunt)
        same = blunt == [conversation, variables]
        if not same and specials.count(rendered) > specials.count(self._run(template, *blunt)):
            raise ValueError("the chat template would join this text into a special token")
        return _OWNED.sub(lambda found: chr(int(found[1])), rendered)

    def own(self, text: str) -> str:
        """Our text, to add to a message. Its control tokens count as the template's."""
        return self._controls.quote(text, _OWN)

    def source(self, variables: Mapping[str, Any]) -> str:
        """The template that `render` runs."""
        source = variables.get("chat_template") or self._template(variables)
        if not isinstance(source, str):
            raise ValueError(f"chat_template must be a string, not {type(source).__name__}")
        return source

    def encode(self, rendered: str) -> list[int]:
        aliased = self._controls.pattern.sub(lambda found: self._alias(found[0]), rendered)
        return self._encode(unquoted(aliased))

    def _encode(self, text: str) -> list[int]:
        (backend, real_ids), added = self._aliased, self._tokenizer.added
        controls = set(self._controls.ids.values())
        found, ids, matched = encoding(backend, text, False), [], set()
        for id, piece, (start, end) in zip(found.ids, found.tokens, found.offsets, strict=True):
            if id in real_ids and piece != backend.model.id_to_token(id):
                ids.append(real_ids[id])
                matched.add(text.find(_ALIAS, start, end) - 1)
            elif id in controls:
                ids += self._respelled(id, text[start:end])
            else:
                ids.append(id)
        # A token that is matched after normalizing may not match everywhere. There it is text.
        restored = _ALIASED.sub(
            lambda one: one[0] if one.start() in matched else added[int(one[1])].content, text
        )
        return ids if restored == text else self._encode(restored)

    def _template(self, variables: Mapping[str, Any]) -> str:
        templates = self._tokenizer.require().templates
        if template := (variables.get("tools") and templates.get("tool_use")) or templates.get(
            "default"
        ):
            return str(template)
        cause = self._tokenizer.source.missing("chat_template.jinja")
        cause = f"none of {list(templates)} is the default" if templates else cause
        raise ValueError(f"there is no chat template ({cause}); give a plain prompt")

    def _run(self, template: str, conversation: list[Any], variables: Mapping[str, Any]) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        files = self._tokenizer.require()
        arguments = {**files.named, "add_generation_prompt": True, **variables}
        if arguments["add_generation_prompt"] and arguments.get("continue_final_message"):
            raise ValueError("continue_final_message needs add_generation_prompt to be false")

        def run() -> str:
            try:
                found = render_jinja_template([conversation], chat_template=template, **arguments)
            except Exception as error:  # a template can raise anything
                cause = unquoted(str(error))
                raise ValueError(f"the chat template refused these messages: {cause}") from None
            return str(found[0][0])

        return in_time(run, len(conversation))

    @functools.cached_property
    def _specials(self) -> "_Spellings":
        return _Spellings(self._tokenizer.specials)

    @functools.cached_property
    def _controls(self) -> "_Spellings":
        ids = self._tokenizer.added_ids
        return _Spellings(self._of_turns.ids | {tag: ids[tag] for tag in ALL_TAGS if tag in ids})

    @functools.cached_property
    def _of_turns(self) -> "_Spellings":
        turns = ""
        for roles in _EXCHANGES:
            exchange = [{"role": role, "content": "a"} for role in roles.split()]
            with contextlib.suppress(ValueError):  # it may not take these roles
                turns += self._run(self._template({}), exchange, {"add_generation_prompt": False})
        added = self._tokenizer.added
        marks = added.keys() & self._tokenizer.encode(turns, add_special_tokens=False)
        spelled = {added[id].content: id for id in marks if _is_a_mark(added[id].content)}
        return _Spellings(self._tokenizer.specials | spelled)

    @functools.cached_property
    def _in_answers(self) -> "_Spellings":
        """A template may split the model's own answers at a mark, such as </think>."""
        source = "".join(self._tokenizer.require().templates.values())
        parsed = set(re.findall(r"""split\(["']([^"']+)""", source)) - self._specials.ids.keys()
        return _Spellings({one: id for one, id in self._of_turns.ids.items() if one not in parsed})

    @functools.cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The tokenizer with secret spellings for control tokens, and its added tokens' real ids.

        It splits the text around each token as the original does, with the same stripping.
        """
        original = self._tokenizer.require().backend
        backend = tokenizers.Tokenizer(original.model)  # the vocabulary is shared
        for part in ("normalizer", "pre_tokenizer"):
            if (value := getattr(original, part)) is not None:
                setattr(backend, part, value)
        twins = original.get_added_tokens_decoder()
        for twin in twins.values():
            if twin.content in self._controls.ids:
                twin.content = self._alias(twin.content)
        backend.add_tokens(list(twins.values()))
        real = {twin.content: id for id, twin in twins.items()}
        return backend, {
            id: real[t.content] for id, t in backend.get_added_tokens_decoder().items()
        }

    def _alias(self, spelling: str) -> str:
        return f"<{_ALIAS}{self._controls.ids[spelling]}>"

    def _respelled(self, id: int, text: str) -> list[int]:
        """A vocabulary may have a control token among its pieces, and choose it for plain text."""
        backend, spelling = self._tokenizer.require().backend, self._tokenizer.added[id].content
        if spelling not in (backend.normalizer.normalize_str(text) if backend.normalizer else text):
            return [id]  # it stands for a character that the vocabulary lacks
        return [token.id for character in spelling for token in backend.model.tokenize(character)]


class _Spellings:
    def __init__(self, ids: dict[str, int]) -> None:
        self.ids = ids
        self.pattern = re.compile(_any_of(ids) if ids else "(?!)")
        self._starts = re.compile(f"(?={self.pattern.pattern}).", re.DOTALL)
        self._brackets = {one[0] for one in ids if _is_a_mark(one)}

    def quote(self, text: str, prefix: str = _QUOTE) -> str:
        if not self.pattern.search(text):  # which is far quicker
            return text
        return self._starts.sub(lambda found: f"{prefix}{ord(found[0]):07}", text)

    def blunt(self, text: str) -> str:
        """Without the brackets that begin them, whatever a template does can spell none."""
        for bracket in self._brackets:
            text = text.replace(bracket, "_")
        return text

    def count(self, text: str) -> int:
        return len(self.pattern.findall(text))


def characters_in(value: Any) -> int:
    """Of all the strings in a conversation or its variables."""
    if isinstance(value, Mapping):
        return sum(map(characters_in, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(characters_in, value))
    return len(value) if isinstance(value, str) else 0


def unquoted(rendered: str) -> str:
    return _QUOTED.sub(lambda found: chr(int(found[1])), rendered)


def _any_of(words: Collection[str]) -> str:
    """A pattern for the longest that matches. It is a tree, as there may be thousands."""
    branches: dict[str, list[str]] = {}
    for word in filter(None, words):
        branches.setdefault(word[0], []).append(word[1:])
    either = "|".join(
        re.escape(first) + (_any_of(rests) if len(rests) > 1 else re.escape(rests[0]))
        for first, rests in branches.items()
    )
    return f"(?:{either}){'?' * ('' in words)}"


def _is_a_mark(spelling: str) -> bool:
    return not (spelling[0].isalnum() or spelling[0].isspace() or spelling[0] == "▁")


def _each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_each_string(k, change): _each_string(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_each_string(item, change) for item in value]
    return value


def plain_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies, each with a role and with a string for its content."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ValueError("messages must be a non-empty list of {'role': ..., 'content': ...}")
    return list(map(_plain_message, messages))


def _plain_message(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise ValueError("each message must be a dict with a 'role' and a 'content'")
    content = message.get("content")
    for part in content if isinstance(content, list) else ():
        if isinstance(part, Mapping) and (kind := part.get("type")) and not _is_text_part(part):
            raise ValueError(f"only text parts are implemented, not a message's {kind!r:.40}")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str) and not (content is None and role in ("assistant", "tool")):
        raise ValueError("a message's 'content' must be a string, or a list of text parts")
    if not re.fullmatch(r"[\w -]+", role):  # a template may write it between brackets
        raise ValueError(f"a message's role must be a word, not {role!r:.40}")
    return {**message, "role": "system" if role == "developer" else role, "content": content or ""}


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
