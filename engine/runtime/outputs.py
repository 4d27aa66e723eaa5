"""What `LLM` returns, under vLLM's names."""

from dataclasses import dataclass, field

from ...reference.ops.sample import Logprob
from ..text.reply.events import ToolCall


@dataclass
class CompletionOutput:
    index: int
    #: The answer, without the reasoning and the tool calls.
    text: str
    token_ids: list[int]
    #: For each token, by token id: its own logprob and the best ones. None unless asked for.
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    #: "stop", "tool_calls", "length", or "error" if no token could be chosen. None while it runs.
    finish_reason: str | None
    #: The stop string or stop token id that ended it; None for the model's own end of text.
    stop_reason: str | int | None
    #: What a model in a chat thought before it answered, if anything.
    reasoning: str | None = None
    #: A call that was cut off is not among them.
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass
class RequestMetrics:
    """Readings of `time.monotonic`."""

    arrival_time: float
    first_token_time: float | None = None
    last_token_time: float | None = None


@dataclass
class RequestOutput:
    #: None where the prompt was given as token ids.
    prompt: str | None
    prompt_token_ids: list[int]
    #: Like a completion's logprobs, with None for the first token.
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    #: Prompt tokens that came from the prefix cache.
    num_cached_tokens: int
    metrics: RequestMetrics
    #: Each engine counts its requests from "0".
    request_id: str = ""
