"""Gemma 4 with its vision and audio towers, of which only the text model runs."""

from .common.config import Config
from .common.description import Description
from .common.families import text_model


def describe(c: Config) -> Description:
    return text_model(c, "gemma4_text", "model.language_model", "lm_head")
