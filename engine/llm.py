"""The engine's public face."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..reference.sampling.sampling_params import SamplingParams
from .loading.model import Model
from .metrics.progress import Progress
from .planning import report
from .planning.defaults import DEFAULT_BATCHED_TOKENS, DEFAULT_MODEL, DEFAULT_SEQS
from .planning.options import Options, SkipLayers
from .runtime.outputs import RequestOutput
from .runtime.stream import Stream, step_for
from .text.chat import Message
from .text.prompts import EncodedPrompt, Prompt

if TYPE_CHECKING:
    from ..conformance.shadow import Report

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model from the Hub or a folder, ready to generate. docs/python.md has the arguments."""

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        device: str | torch.device = "auto",
        dtype: str | torch.dtype = "auto",
        backend: str = "auto",
        quantization: str | None = None,
        kv_cache_dtype: str = "auto",
        kv_cache_dtype_skip_layers: SkipLayers = None,
        kv_cache_memory_bytes: int | None = None,
        max_model_len: int | None = None,
        max_num_batched_tokens: int = DEFAULT_BATCHED_TOKENS,
        enable_prefix_caching: bool = True,
        tensor_parallel_size: int = 1,
        debug: str | None = None,
        op_backends: Mapping[str, str] | None = None,
        *,
        max_num_seqs: int = DEFAULT_SEQS,
        generation_config: str | os.PathLike[str] = "auto",
        disable_log_stats: bool = True,
        enable_logging_iteration_details: bool = False,
        enable_mfu_metrics: bool = False,
    ) -> None:
        options = dict(locals())  # but for these two, each argument is a field of Options
        del options["self"], options["model"]
        self._engine = Model(model, Options(**options)).load()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continues each prompt: a string, or {"prompt_token_ids": [...]}.

        `sampling_params` is one for all prompts, or one for each. All are checked before any runs.
        """
        alone = isinstance(prompts, str | Mapping) or not isinstance(prompts, Sequence)
        each: Sequence[Any] = [prompts] if alone else prompts  # type: ignore[assignment]
        return self._run(list(map(self._engine.prompts.prompt, each)), sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list, through the model's chat template."""
        several = isinstance(messages, list | tuple) and messages and not _is_chat(messages)
        each: Sequence[Any] = messages if several else [messages]
        prompts = [self._engine.prompts.chat(one, chat_template_kwargs) for one in each]
        return self._run(prompts, sampling_params, use_tqdm)

    def stream(
        self, prompt: Prompt | Sequence[Message], sampling_params: SamplingParams | None = None
    ) -> Stream:
        """The text that answers one prompt or conversation, piece by piece."""
        encoder = self._engine.prompts
        encoded = encoder.chat(prompt) if _is_chat(prompt) else encoder.prompt(prompt)  # type: ignore[arg-type]
        return Stream(self._engine, self._engine.request(encoded, sampling_params))

    def explain(self) -> str:
        """The kernel that each op runs on, why each other one lost, and the memory planned."""
        return report.as_text(self._engine.plan)

    def shadow_report(self) -> "Report":
        """With debug="shadow": the worst error of each op and layer so far, and the first fault."""
        from .loading.shadow import ShadowEngine

        if not isinstance(self._engine, ShadowEngine):
            raise ValueError("there is a report only if the LLM was made with debug='shadow'")
        return self._engine.shadow.report()

    def get_tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return self._engine.prompts.tokenizer.for_transformers

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the model's generation_config.json."""
        return self._engine.prompts.generation.params({})

    def _run(
        self, prompts: list[EncodedPrompt], params: Params, use_tqdm: bool
    ) -> list[RequestOutput]:
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts, but {len(each)} sampling_params")
        engine = self._engine
        requests = list(map(engine.request, prompts, each))
        try:
            engine.add(requests)
            with Progress("Generating", len(requests), "prompts", shown=bool(use_tqdm)) as progress:
                for request in requests:
                    while not request.finished:
                        step_for(engine, request)
                    progress.update()
        finally:
            engine.abort(requests)
        return [request.output() for request in requests]


def _is_chat(value: object) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping)
