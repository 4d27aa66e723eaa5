"""Mistral 3 with its vision tower, of which only the text model runs."""

from .common.config import Config
from .common.description import Description
from .common.families import text_model


def describe(c: Config) -> Description:
    return text_model(c, "mistral", "language_model.model", "language_model.lm_head")
