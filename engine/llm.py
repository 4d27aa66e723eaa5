"""The engine's public face."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any

import torch

from ..reference.sampling.sampling_params import SamplingParams
from .loading.model import Model
from .metrics.progress import Progress
from .planning import report
from .planning.defaults import DEFAULT_BATCHED_TOKENS, DEFAULT_MODEL, DEFAULT_SEQS
from .planning.options import Options, SkipLayers, check_others
from .planning.speculation import SpeculativeConfig
from .runtime.outputs import RequestOutput
from .runtime.stream import Stream, step_for
from .text.chat import Message
from .text.prompts import EncodedPrompt, Prompt
from .text.tools import ToolChoice

if TYPE_CHECKING:
    from ..conformance.shadow import Report

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model from the Hub, a folder or a GGUF file. docs/python.md has the arguments."""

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
        seed: int | None = None,
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        tokenizer_revision: str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        enforce_eager: bool = False,
        gpu_memory_utilization: float | None = None,
        speculative_config: SpeculativeConfig = "auto",
        **others: Any,
    ) -> None:
        given = locals()
        check_others(others, signature(LLM).parameters)
        # As in vLLM, None stands for the default, which there is no speculation.
        options = {one.name: given[one.name] for one in fields(Options)}
        options = {name: value for name, value in options.items() if value is not None}
        options["speculative_config"] = speculative_config
        self._engine = Model(model, Options(**options)).load()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        **others: Any,
    ) -> list[RequestOutput]:
        """Continues each prompt: a string, or {"prompt_token_ids": [...]}.

        `sampling_params` is one for all prompts, or one for each. All are checked before any runs.
        """
        check_others(others, signature(self.generate).parameters)
        alone = isinstance(prompts, str | Mapping) or not isinstance(prompts, Sequence)
        each: Sequence[Any] = [prompts] if alone else prompts  # type: ignore[assignment]
        return self._run(list(map(self._engine.prompts.prompt, each)), sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool | None = None,
        reasoning_effort: str | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list, through the model's chat template."""
        check_others(others, signature(self.chat).parameters)
        variables = _variables(
            chat_template, add_generation_prompt, continue_final_message, chat_template_kwargs
        )
        several = isinstance(messages, list | tuple) and messages and not _is_chat(messages)
        each: Sequence[Any] = messages if several else [messages]
        encode = partial(
            self._engine.prompts.chat,
            variables=variables,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            reasoning_effort=reasoning_effort,
        )
        return self._run(list(map(encode, each)), sampling_params, use_tqdm)

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Stream:
        """The text that answers one prompt or conversation, piece by piece."""
        encoder = self._engine.prompts
        for_a_chat: dict[str, Any] = {
            "variables": _variables(None, True, False, chat_template_kwargs),
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "reasoning_effort": reasoning_effort,
        }
        if _is_chat(prompt):
            encoded = encoder.chat(prompt, **for_a_chat)  # type: ignore[arg-type]
        elif tools or tool_choice or reasoning_effort or chat_template_kwargs:
            raise ValueError("tools and the template's settings need a list of messages")
        else:
            encoded = encoder.prompt(prompt)  # type: ignore[arg-type]
        return Stream(self._engine, self._engine.request(encoded, _own(sampling_params)))

    def explain(self, verbose: bool = False) -> str:
        """Each op's kernel and the memory planned; if verbose, why every other kernel lost."""
        return report.as_text(self._engine.plan, verbose)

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
        each = (
            [*map(_own, params)] if isinstance(params, Sequence) else [_own(params)] * len(prompts)
        )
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


def _own(params: SamplingParams | None) -> SamplingParams | None:
    """A checked copy, as the caller may assign to theirs before or while a request runs."""
    return replace(params) if isinstance(params, SamplingParams) else params


def _variables(
    template: str | None, opens_a_turn: bool, continues: bool, given: Mapping[str, Any] | None
) -> dict[str, Any]:
    if template is not None and not (isinstance(template, str) and "{" in template):
        raise ValueError("chat_template must be a Jinja template's text; LLM also takes a file")
    if not isinstance(given, Mapping | None):
        raise ValueError("chat_template_kwargs must be a dict")
    variables: dict[str, Any] = {"chat_template": template} if template else {}
    variables |= {"add_generation_prompt": opens_a_turn, "continue_final_message": continues}
    return {**variables, **(given or {})}


def _is_chat(value: object) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping)
