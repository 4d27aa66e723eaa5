"""What one HTTP request asks for, in whichever protocol it came."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..reference.sampling.sampling_params import SamplingParams

Json = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    """A conversation, in the shapes of OpenAI's chat completions. The engine checks them."""

    messages: list[Json]
    #: The template's.
    variables: Mapping[str, Any]
    tools: list[Json]
    tool_choice: str | Json | None
    parallel_tool_calls: bool
    reasoning_effort: str | None

    def __len__(self) -> int:
        return len(self.messages)


#: Text, token ids or a conversation.
Prompt = str | list[int] | Chat


@dataclass(frozen=True, kw_only=True)
class Call:
    #: Of the body.
    size: int
    cache_labels: list[str]
    prompts: list[Prompt]
    params: SamplingParams
    stream: bool
    #: The output that must fit in the context. 0 only scores the prompt. With None, the length in
    #: `params` is only a ceiling.
    max_tokens: int | None = None
    max_tokens_name: str = "max_tokens"
    include_usage: bool = False
    return_token_ids: bool = False
    #: vLLM's field of this name, which is reported apart from the echo's logprobs.
    prompt_logprobs: int | None = None
    echo: bool = False
    #: What the protocol keeps of the request, for its reply.
    kept: Json = field(default_factory=dict)

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.params.n
