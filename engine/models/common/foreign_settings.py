"""Settings in config.json that transformers passes over for these families, and we must not.

A family's config class gives the meaning of its own keys. Most others are notes left by tools, but
these change what the authors' code, or another engine, computes.
"""

from collections.abc import Container, Iterator
from typing import Any

from ....ops.checks import positive_int
from ....registry import UnsupportedError
from ...checkpoint.settings import Settings, shown

#: Each is refused unless it is null or has one of these values, at which it does nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "add_cross_attention": (False,),
    "alibi": (False,),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (0,),
    "clip_qkv": (),
    "final_logit_softcapping": (0,),
    "interleaved_sliding_window": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "llama_4_scaling": (),
    "logit_scale": (1,),
    "no_rope_layers": (),
    "per_layer_config": ({},),
    "position_embedding_type": ("rope", "rotary"),
    "query_pre_attn_scalar": (),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "rotary_pct": (1,),
    "scale_depth": (),
    "scale_emb": (1,),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
    "use_bidirectional_attention": (False,),
    "use_mrope": (False,),
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "logits_scaling": (1,),
    "residual_multiplier": (1,),
}


def refuse_foreign_settings(raw: dict[str, Any], read: Container[str]) -> None:
    """`read` has the keys that the family heeded."""
    for key, neutral in _NEUTRAL.items():
        if key not in read and raw.get(key) not in (None, *neutral):
            raise UnsupportedError(f"{key}={shown(raw[key])} is not implemented")


def refuse_foreign_code(raw: dict[str, Any]) -> None:
    """A copy of the family's own class, as some checkpoints carry, is taken to compute the same."""
    usual = f".{raw['model_type'].replace('_', '')}forcausallm"
    code = Settings(raw.get("auto_map") or {}, "auto_map").get("AutoModelForCausalLM")
    if code and not str(code).lower().endswith(usual):
        raise UnsupportedError(
            f"auto_map says that the model is {shown(code)}, and a checkpoint's code is never run"
        )


def position_limits(raw: dict[str, Any], read: Container[str]) -> Iterator[tuple[str, int]]:
    """Settings that do nothing up to some length, and are not implemented beyond it."""
    # Engines differ on whether a family that has no window of its own obeys this.
    window = raw.get("sliding_window")
    if window and "sliding_window" not in read and raw.get("use_sliding_window", True):
        yield f"sliding_window for {raw['model_type']}", positive_int("sliding_window", window)
    if values := raw.get(name := "dual_chunk_attention_config"):
        chunks = Settings(values, name)
        yield name, positive_int(name, chunks["chunk_size"] - chunks["local_size"])
