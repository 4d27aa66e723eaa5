"""Turns what users give as a prompt into checked token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..reference import sampling_params
from .tokenizer import Message, Tokenizer

Prompt = str | Mapping[str, Any]

_CHARACTERS_FOR_A_TOKEN = 256  # longer text is refused without being tokenized


@dataclass(frozen=True)
class EncodedPrompt:
    text: str | None
    token_ids: list[int]


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int

    def prompt(self, prompt: Prompt) -> EncodedPrompt:
        if isinstance(prompt, Mapping) and set(prompt) == {"prompt_token_ids"}:
            return self._checked(None, prompt["prompt_token_ids"])
        text = (
            prompt["prompt"]
            if isinstance(prompt, Mapping) and set(prompt) == {"prompt"}
            else prompt
        )
        if not isinstance(text, str):
            raise ValueError(
                f"a prompt must be a string or {{'prompt_token_ids': [...]}}, not {prompt!r:.80}"
            )
        return self._encoded(text, add_special_tokens=True)

    def chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None
    ) -> EncodedPrompt:
        text = self.tokenizer.render_chat(messages, variables or {})
        return self._encoded(text, add_special_tokens=False)

    def check_length(self, ids: list[int]) -> None:
        if not ids:
            raise ValueError("the prompt is empty")
        if len(ids) >= self.max_model_len:
            raise self._too_long(f"{len(ids):,} tokens")

    def _encoded(self, text: str, *, add_special_tokens: bool) -> EncodedPrompt:
        if len(text) > _CHARACTERS_FOR_A_TOKEN * self.max_model_len:
            raise self._too_long(f"{len(text):,} characters")
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens) if text else []
        return self._checked(text, ids)

    def _checked(self, text: str | None, ids: Any) -> EncodedPrompt:
        ids = list(sampling_params.token_ids("prompt_token_ids", ids, self.vocab_size))
        self.check_length(ids)
        return EncodedPrompt(text, ids)

    def _too_long(self, length: str) -> ValueError:
        return ValueError(
            f"the prompt is too long: it has {length}, and with at least one token of output it "
            f"must fit in max_model_len={self.max_model_len:,} tokens"
        )
