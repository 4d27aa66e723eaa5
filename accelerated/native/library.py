"""Loads a native library. Loading the CUDA library does not start CUDA."""

import ctypes
import functools
import json

from ...registry.threads import OPENMP
from .build import CpuRecipe, Recipe


class Library:
    """What a recipe built. `missing` says, by their name, why some kernels cannot be used."""

    def __init__(self, recipe: Recipe) -> None:
        self.dll: ctypes.CDLL | None = None
        self.missing: dict[str, str] = {}
        try:
            self.missing = json.loads(recipe.report.read_text())
            dll = ctypes.CDLL(str(recipe.library))
            dll.vk_source_hash.restype = ctypes.c_char_p
            if dll.vk_source_hash().decode() == recipe.source_hash():
                if isinstance(recipe, CpuRecipe):
                    dll.vk_set_lender(OPENMP.GOMP_parallel)
                self.dll = dll
                return
            fault = "is older than its sources"  # under ctypes it would corrupt memory
        except (OSError, json.JSONDecodeError) as error:
            fault = f"did not load ({error})"
        reason = f"the {recipe.title} library {fault}; reinstall verikern"
        self.missing = dict.fromkeys(recipe.kernels, reason) | self.missing


@functools.cache
def installed(recipe: Recipe) -> Library:
    return Library(recipe)
