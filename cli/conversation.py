"""A conversation's turns, and how many of them fit in the model's context."""

import bisect
import sys
from dataclasses import replace

from ..engine.text.prompts import EncodedPrompt, PromptEncoder

_ANSWER_SHARE = 0.25  # of the context is kept free, unless max_tokens is less
#: After a drop all that is left is computed afresh, so one drop makes room for several turns.
_SHARE_AFTER_A_DROP = 0.5


class Conversation:
    def __init__(self, prompts: PromptEncoder, system: str | None, effort: str | None) -> None:
        self.system = system
        #: Each is a question and its answer.
        self.turns: list[tuple[str, str]] = []
        self._prompts, self._effort = prompts, effort
        self._unlimited = replace(prompts, max_model_len=sys.maxsize)

    def prompt_for(self, question: str, max_tokens: int | None) -> tuple[EncodedPrompt, int]:
        """With the number of old turns that it leaves out, to make room for the answer."""

        def prompt(dropped: int, encoder: PromptEncoder = self._unlimited) -> EncodedPrompt:
            messages = [{"role": "system", "content": self.system}] if self.system else []
            for asked, answer in self.turns[dropped:]:
                messages.append({"role": "user", "content": asked})
                messages.append({"role": "assistant", "content": answer})
            messages.append({"role": "user", "content": question})
            return encoder.chat(messages, reasoning_effort=self._effort)

        count, context = len(self.turns), self._prompts.max_model_len
        alone = prompt(count, self._prompts)  # which refuses a question that can never fit
        whole = prompt(0) if count else alone
        if len(whole.token_ids) + min(max_tokens or context, context * _ANSWER_SHARE) <= context:
            return whole, 0
        most = context * _SHARE_AFTER_A_DROP
        dropped = bisect.bisect(range(count), False, key=lambda n: len(prompt(n).token_ids) <= most)
        return prompt(dropped), dropped
