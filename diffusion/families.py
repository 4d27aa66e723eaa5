"""The pipelines that the stage runs, each as a small description."""

from dataclasses import dataclass

import torch

from ..registry import UnsupportedError
from .padding import Padder, pad_flux, pad_qwen_image


@dataclass(frozen=True)
class Family:
    #: None where the condition is a class label, not text.
    padder: Padder | None
    block_lists: tuple[str, ...] = ("transformer_blocks",)
    #: The transformer's modules that no graph may hold.
    eager_modules: tuple[str, ...] = ()
    #: Each set of arguments that gives a negative prompt.
    negative_prompts: tuple[tuple[str, ...], ...] = ()

    def blocks(self, transformer: torch.nn.Module) -> list[torch.nn.Module]:
        return [block for name in self.block_lists for block in getattr(transformer, name)]


FAMILIES = {
    "DiTPipeline": Family(None),
    "FluxPipeline": Family(
        pad_flux,
        ("transformer_blocks", "single_transformer_blocks"),
        negative_prompts=(
            ("negative_prompt",),
            ("negative_prompt_embeds", "negative_pooled_prompt_embeds"),
        ),
    ),
    # Its rotary tables live in an LRU cache, which could free one that a graph reads.
    "QwenImagePipeline": Family(
        pad_qwen_image,
        eager_modules=("pos_embed",),
        negative_prompts=(("negative_prompt",), ("negative_prompt_embeds",)),
    ),
}


def family_named(*names: object) -> Family:
    """`names` are a pipeline's class and then its bases."""
    for name in names:
        if isinstance(name, str) and name in FAMILIES:
            return FAMILIES[name]
    raise UnsupportedError(
        f"{names[0]} is not a supported pipeline; those are {', '.join(FAMILIES)}"
    )
