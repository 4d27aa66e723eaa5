"""GLM-4.7-Flash: DeepSeek-V3 with a list of its dense layers."""

from functools import partial

from . import deepseek_v3
from .common.config import Config
from .common.description import Description


def describe(c: Config) -> Description:
    kinds, layers = c["mlp_layer_types"], c.size("num_hidden_layers")
    if not c.raw.get("mlp_layer_types") and (dense := c.get("first_k_dense_replace")) is not None:
        kinds = ["dense" if index < dense else "sparse" for index in range(layers)]
    if len(kinds) != layers or {*kinds} - {"dense", "sparse"}:
        raise ValueError(
            f"mlp_layer_types must say 'dense' or 'sparse' for each of {layers} layers"
        )
    return deepseek_v3.decoder(c, partial(deepseek_v3.attention, c), lambda i: kinds[i] == "dense")
