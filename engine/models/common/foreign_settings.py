"""Settings in config.json that transformers passes over for these families, and we must not.

A family's config class gives the meaning of its own keys. Most others are notes left by tools, but
these change what the authors' code, or another engine, computes.
"""

from typing import Any

from ....ops.checks import positive_int
from ....registry import UnsupportedError
from ...checkpoint.settings import Settings, shown
from .families import Family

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
}
_MULTIPLIERS: dict[str, tuple[object, ...]] = {
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "logits_scaling": (1,),
    "residual_multiplier": (1,),
}


def refuse_foreign_settings(raw: dict[str, Any], family: Family) -> None:
    for key, neutral in (_NEUTRAL if family.multipliers else _NEUTRAL | _MULTIPLIERS).items():
        if raw.get(key) not in (None, *neutral):
            raise UnsupportedError(f"{key}={shown(raw[key])} is not implemented")
    # A copy of the family's own class, as some checkpoints carry, is taken to compute the same.
    usual = f".{raw['model_type'].replace('_', '')}forcausallm"
    code = Settings(raw.get("auto_map") or {}, "auto_map").get("AutoModelForCausalLM")
    if code and not str(code).lower().endswith(usual):
        raise UnsupportedError(
            f"auto_map says that the model is {shown(code)}, and a checkpoint's code is never run"
        )


def position_limits(raw: dict[str, Any], family: Family) -> dict[str, int]:
    """Settings that do nothing up to some length, and are not implemented beyond it."""
    limits = {}
    # Engines differ on whether a family that has no window of its own obeys this.
    if not family.sliding and raw.get("sliding_window") and raw.get("use_sliding_window", True):
        name = f"sliding_window for {raw['model_type']}"
        limits[name] = positive_int("sliding_window", raw["sliding_window"])
    if values := raw.get(name := "dual_chunk_attention_config"):
        chunks = Settings(values, name)
        limits[name] = positive_int(name, chunks["chunk_size"] - chunks["local_size"])
    return limits
