"""vLLM's arguments that verikern does not act on. The command line reads this without torch."""

from typing import NamedTuple


class Lacking(NamedTuple):
    advice: str = ""
    #: Spellings of the values that ask for nothing. So do None, False and an empty collection.
    neutral: tuple[str, ...] = ()


def _by_name(groups: dict[str, str]) -> dict[str, str]:
    return {name: reason for names, reason in groups.items() for name in names.split()}


#: These cannot change an answer. Each is accepted with a warning, which gives the reason.
HARMLESS = _by_name(
    {
        "trust_remote_code code_revision": "a checkpoint's code is never run",
        "enable_auto_tool_choice tool_call_parser reasoning_parser enable_reasoning": (
            "tool calls and reasoning are recognized from the model's chat template"
        ),
        "guided_decoding_backend": "structured output always runs on llguidance",
        "chat_template_content_format": "a template is given each message's content as a string",
        "enable_chunked_prefill": "prompts are always computed in chunks of max_num_batched_tokens",
        "swap_space": "a request that loses its place in the KV cache is computed again",
        "block_size": "the size of the KV cache's blocks is fixed",
        "max_logprobs": "the limit is fixed",
        "served_model_name": "only the server gives the model a name",
        "compilation_config optimization_level": "the model is not compiled",
        "max_seq_len_to_capture cudagraph_capture_sizes max_cudagraph_capture_size": (
            "the CUDA graphs' sizes follow from max_num_seqs"
        ),
        "attention_backend disable_cascade_attn": "backend and op_backends choose the kernels",
        "async_scheduling disable_async_output_proc num_scheduler_steps": "there is one scheduler",
        "distributed_executor_backend disable_custom_all_reduce enable_expert_parallel": (
            "there is one way to share a model among processes"
        ),
        "limit_mm_per_prompt mm_processor_kwargs mm_processor_cache_gb language_model_only": (
            "models take only text"
        ),
        "use_tqdm_on_load safetensors_load_strategy max_parallel_loading_workers": (
            "there is one way to load weights"
        ),
        "enable_log_requests disable_log_requests max_log_len": "requests' text is never logged",
        "uvicorn_log_level disable_uvicorn_access_log": "the server writes its own log",
        "enable_prompt_tokens_details": "usage always has them",
    }
)

_ADAPTERS = Lacking("merge the adapter into the model")
_EDIT = Lacking("edit config.json in a copy of the model's folder")
_SPLIT = Lacking("tensor_parallel_size splits a model", ("1",))
_TLS = Lacking("put a proxy that has TLS in front of the server")
_GENERATES = Lacking("models only generate text", ("auto", "generate", "none"))
_FORMATS = Lacking("models are read in Hugging Face's format", ("auto", "hf", "safetensors"))

#: Each is refused, unless its value is neutral.
LACKING = {
    **dict.fromkeys(
        ("enable_lora", "lora_modules", "lora_request", "max_loras", "max_lora_rank"), _ADAPTERS
    ),
    **dict.fromkeys(("hf_overrides", "hf_config_path", "rope_scaling", "rope_theta"), _EDIT),
    **dict.fromkeys(("pipeline_parallel_size", "data_parallel_size"), _SPLIT),
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile", "ssl_ca_certs"), _TLS),
    **dict.fromkeys(("task", "runner", "convert"), _GENERATES),
    **dict.fromkeys(("load_format", "config_format", "tokenizer_mode"), _FORMATS),
    "config": Lacking("give the file's settings as flags"),
    "cpu_offload_gb": Lacking("quantization makes a model smaller", ("0", "0.0")),
    "default_chat_template_kwargs": Lacking("give chat_template_kwargs with each request"),
    "download_dir": Lacking("set HF_HUB_CACHE"),
    "guided_options_request": Lacking("use SamplingParams(structured_outputs=...)"),
    "hf_token": Lacking("set HF_TOKEN, or run `hf auth login`", ("True",)),
    "logits_processors": Lacking("see logit_bias, bad_words and structured_outputs"),
    "logprobs_mode": Lacking("set it in SamplingParams", ("raw_logprobs",)),
    "model_impl": Lacking("models run on verikern's own code", ("auto", "vllm")),
    "num_gpu_blocks_override": Lacking("kv_cache_memory_bytes sizes the KV cache"),
    "override_generation_config": Lacking("generation_config takes a folder with other defaults"),
    "prompt_token_ids": Lacking("give each prompt as {'prompt_token_ids': [...]}"),
    "scheduling_policy": Lacking("requests share the steps", ("fcfs",)),
    "skip_tokenizer_init": Lacking("SamplingParams(detokenize=False) leaves the text out"),
    **dict.fromkeys(
        (
            "calculate_kv_scales",
            "disable_sliding_window",
            "enable_prompt_embeds",
            "enable_sleep_mode",
            "kv_transfer_config",
            "priority",
            "structured_outputs_config",
            "tokenization_kwargs",
        ),
        Lacking(),
    ),
}
