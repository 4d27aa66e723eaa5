"""RoPE's keys and tensors in a GGUF file, as config.json's rope_parameters."""

from ....registry import UnsupportedError
from .keys import Keys
from .transforms import Config

MOST_POSITIONS = 1 << 25
_TRAINED = "original_max_position_embeddings"
_STRETCHES = "rope_freqs.weight"
_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"


def read_rope(k: Keys, head_dim: int) -> Config:
    turned = k.size("rope.dimension_count", head_dim, most=head_dim)
    positions = k.size("context_length", most=MOST_POSITIONS)
    trained = k.size("rope.scaling.original_context_length", positions, MOST_POSITIONS)
    kind = k.one_of("rope.scaling.type", "linear", "none", "yarn", "longrope")
    factor = k.number("rope.scaling.factor", k.get("rope.scale_linear", 0)) or 1
    factor, gain = 1 if kind == "none" else factor, k.number("rope.scaling.attn_factor", 1)
    if factor * trained > MOST_POSITIONS or (factor < 1 and kind == "yarn"):
        raise ValueError(f"rope.scaling.factor must not be {factor}")
    k.harmless("rope.scaling.finetuned")
    if min(base := k.number("rope.freq_base", 1e4), trained) <= 1:
        raise ValueError(f"RoPE's freq_base ({base}) and context length ({trained}) must exceed 1")
    rope: Config = {"rope_theta": base}
    if turned != head_dim:  # the half keeps it from rounding down
        rope["partial_rotary_factor"] = (turned + 0.5) / head_dim
    scaled = {"factor": factor, _TRAINED: trained}
    names = (_SHORT, _LONG) if k.has(_SHORT) else (_STRETCHES,) * 2 * k.has(_STRETCHES)
    if kind == "yarn":
        if names:
            raise UnsupportedError(f"YaRN together with the tensor {names[0]} is not implemented")
        return rope | {"rope_type": "yarn"} | scaled | _yarn(k, gain)
    k.harmless(*(name for name in k.names() if name.startswith("rope.scaling.yarn_")))
    if not names and gain == 1:
        return rope | {"rope_type": "default" if factor == 1 else "linear"} | scaled
    # A stretch for each pair. It is how Llama 3's scaling is stored, and Gemma 4's still pairs.
    stretches = [k.vector(name, turned // 2) for name in names] or [[1.0] * (turned // 2)] * 2
    short, long = ([factor * stretch for stretch in each] for each in stretches)
    lists = {"short_factor": short, "long_factor": long, _TRAINED: trained}
    return rope | {"rope_type": "longrope", "attention_factor": gain} | lists


def _yarn(k: Keys, gain: float) -> Config:
    k.one_of("rope.scaling.yarn_ext_factor", 1)
    yarn: Config = {
        f"beta_{speed}": k.number(f"rope.scaling.yarn_beta_{speed}", 0)
        for speed in ("fast", "slow")
    }
    if k.get(key := "rope.scaling.yarn_truncate") is not None:
        yarn["truncate"] = k.flag(key)
    if slope := k.number("rope.scaling.yarn_log_multiplier", 0):
        yarn |= {"mscale": 1.0, "mscale_all_dim": slope}
    # The converter writes two settings here. Models use one to lower the gain by a factor, and the
    # other to replace it, and no gain is below 1.
    own = k.number("rope.scaling.yarn_attn_factor", 1)
    return yarn | {"attention_factor" if own > 1 else "attn_factor": own * gain}
