"""Turns what users give as a prompt into checked token ids."""

import reprlib
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ...reference.sampling import sampling_params
from .chat import ChatTemplate, Message, characters_in, unquoted
from .conversation import Conversations
from .generation import Generation
from .matcher import Grammars
from .reply.form import ReplyForm
from .tokenizer import Tokenizer
from .tools import ToolChoice, read_tools

Prompt = str | Mapping[str, Any]

_CHARACTERS_FOR_A_TOKEN = 256  # longer text is refused without being tokenized
#: Longer text is first counted in parts, so that refusing it costs no more than a full context.
_PART = 1 << 15
_TOKENS_FOR_A_CUT = 64  # far more than cutting a text adds to its tokens


@dataclass(frozen=True)
class EncodedPrompt:
    text: str | None
    token_ids: list[int]
    #: Whether the output carries this text on. The answer in a chat is a text of its own.
    continued: bool = True
    #: Set if the reply may hold reasoning or tool calls.
    form: ReplyForm | None = None


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer
    template: ChatTemplate
    generation: Generation
    vocab_size: int
    max_model_len: int

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.vocab_size, self.generation.eos_token_ids)

    @cached_property
    def _conversations(self) -> Conversations:
        return Conversations(self.template, self.tokenizer)

    def prompt(self, prompt: Prompt) -> EncodedPrompt:
        if isinstance(prompt, Mapping) and set(prompt) == {"prompt_token_ids"}:
            return EncodedPrompt(None, self._checked(prompt["prompt_token_ids"]))
        text = (
            prompt["prompt"]
            if isinstance(prompt, Mapping) and set(prompt) == {"prompt"}
            else prompt
        )
        if not isinstance(text, str):
            raise ValueError(
                "a prompt must be a string or {'prompt_token_ids': [...]}, "
                f"not {reprlib.repr(prompt)}"
            )
        encode = partial(self.tokenizer.encode, text, add_special_tokens=True)
        return EncodedPrompt(text, self._encoded(text, encode))

    def chat(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool | None = None,
        reasoning_effort: str | None = None,
    ) -> EncodedPrompt:
        """All but the template's `variables` are as in OpenAI's chat completions."""
        variables = variables or {}
        self._check_characters(characters_in([messages, variables, tools]))
        offered = read_tools(tools, tool_choice, parallel_tool_calls)
        rendered, form = self._conversations.render(messages, variables, offered, reasoning_effort)
        text = unquoted(rendered)
        ids = self._encoded(text, partial(self.template.encode, rendered))
        return EncodedPrompt(text, ids, not variables.get("add_generation_prompt", True), form)

    def check_length(self, ids: Sized) -> None:
        if not len(ids):
            raise ValueError("the prompt is empty")
        if len(ids) >= self.max_model_len:
            raise self._too_long(f"{len(ids):,} tokens")

    def _check_characters(self, count: int) -> None:
        if count > _CHARACTERS_FOR_A_TOKEN * self.max_model_len:
            raise self._too_long(f"{count:,} characters")

    def _encoded(self, text: str, encode: Callable[[], list[int]]) -> list[int]:
        self._check_characters(len(text))
        least = 0
        for start in range(0, len(text), _PART) if len(text) > _PART else ():
            part = self.tokenizer.encode(text[start : start + _PART], add_special_tokens=False)
            if (least := least + len(part) - _TOKENS_FOR_A_CUT) > self.max_model_len:
                raise self._too_long(f"more than {least:,} tokens")
        return self._checked(encode() if text else [])

    def _checked(self, ids: Any) -> list[int]:
        if isinstance(ids, list):
            self.check_length(ids)  # before each is looked at
        checked = list(sampling_params.token_ids("prompt_token_ids", ids, self.vocab_size))
        self.check_length(checked)
        return checked

    def _too_long(self, length: str) -> ValueError:
        return ValueError(
            f"the prompt is too long: it has {length}, and with at least one token of output it "
            f"must fit in max_model_len={self.max_model_len:,} tokens"
        )
