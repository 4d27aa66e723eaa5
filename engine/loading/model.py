"""Opening a model: the quick checks first, the downloads next, and the weights last."""

import functools
import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from ...registry import thread_count
from ..checkpoint.checkpoint import Checkpoint
from ..parallel.join import joined
from ..parallel.place import Place, place_for
from ..planning import report
from ..planning.kernels import Kernels
from ..planning.options import Options
from ..planning.placement import device_for
from ..planning.plan import Plan, make_plan
from ..runtime.engine import Engine
from ..text.chat import ChatTemplate
from ..text.generation import read_generation
from ..text.prompts import PromptEncoder
from ..text.tokenizer import Tokenizer
from .calibration import calibrated
from .loader import load_decoder
from .release import Release, open_release, open_tokenizer


class Model:
    """A model that has been described and planned for. No weights have been fetched yet.

    If they are at hand, `plan` is the one that `load` follows. If not, it is what config.json leads
    one to expect, so that a model that cannot run is refused before its download.
    """

    def __init__(
        self, model: str | os.PathLike[str], options: Options, place: Place | None = None
    ) -> None:
        self._options, self._place = options, place or place_for(options.tensor_parallel_size)
        kernels, self._engine_class = _classes(options.debug)
        device = device_for(options.device, self._place)
        self.kernels = kernels(options.backend, options.op_backends, device)
        self._release = open_release(model, options.revision)
        self._checkpoint, self.plan = self._planned(fetch=False)

    @property
    def file_format(self) -> str:
        return self._checkpoint.file_format

    def prompts(self) -> PromptEncoder:
        """Lets a prompt be checked before the weights load."""
        return replace(self._prompts, max_model_len=self.plan.max_model_len)

    def fetch(self) -> Checkpoint:
        """Gets ready to read the weights. That downloads them if need be, and settles `plan`."""
        if not self._checkpoint.has_files:
            self._checkpoint, self.plan = self._planned(fetch=True)
        # torch counts the machine's cores, and its idle threads would spend a container's quota.
        if thread_count() < torch.get_num_threads():
            torch.set_num_threads(thread_count())
        return self._checkpoint

    def load(self) -> Engine:
        """On a rank other than 0 this does not return: it serves rank 0, and then exits."""
        self._check_memory()
        prompts, kernels = self._prompts, self.kernels
        self.fetch()
        self._check_memory()
        with (
            joined(self.plan) as (plan, ranks),
            torch.inference_mode(False),
            # A device as a context slows every call to torch, so it is one only where it must be.
            nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
            torch.autocast(plan.device.type, enabled=False),
        ):
            self.plan = plan
            if not plan.place.rank:
                report.log_start(plan, prompts.generation.defaults)
            decoder = load_decoder(plan, self._checkpoint, kernels, ranks)
            self._checkpoint.close()
            decoder = calibrated(decoder, plan, kernels, prompts.tokenizer)
            return self._engine_class(plan, decoder, kernels, self.prompts())

    def _check_memory(self) -> None:
        self.plan.check_memory()
        if why := report.over_its_share(self.plan):
            raise MemoryError(f"too little memory for {self.plan.model}: {why}")

    def _planned(self, *, fetch: bool) -> tuple[Checkpoint, Plan]:
        description, checkpoint = self._release.description, self._release.checkpoint(fetch=fetch)
        plan = make_plan(description, checkpoint, self._options, self.kernels, self._place)
        return checkpoint, plan

    @functools.cached_property
    def _prompts(self) -> PromptEncoder:
        options, vocab_size = self._options, self.plan.vocab_size
        tokenizer, suggested = _tokenizer(self._release, options), self._release.suggested()
        generation = read_generation(suggested, tokenizer, vocab_size, options.generation_config)
        template = ChatTemplate(tokenizer)
        if self._options.chat_template:  # a server would otherwise start, and refuse every chat
            template.render([{"role": "user", "content": "?"}], {})
        return PromptEncoder(tokenizer, template, generation, vocab_size, self.plan.max_model_len)


def _tokenizer(model: Release, options: Options) -> Tokenizer:
    name = os.fspath(options.tokenizer or model.name)
    if name == model.name and not options.tokenizer_revision:
        tokenizer = model.tokenizer()
    else:
        tokenizer = open_tokenizer(name, options.tokenizer_revision)
    if not tokenizer.exists and (options.tokenizer or options.chat_template):
        raise FileNotFoundError(tokenizer.source.missing("tokenizer.json"))
    if options.chat_template:
        templates = {"default": _template_text(options.chat_template)}
        return Tokenizer(tokenizer.source, replace(tokenizer.require(), templates=templates))
    return tokenizer


def _template_text(given: str | os.PathLike[str]) -> str:
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(
            f"chat_template must be a Jinja template, or a UTF-8 file that holds one: {error}"
        ) from None


def _classes(debug: str | None) -> tuple[type[Kernels], type[Engine]]:
    if not debug:
        return Kernels, Engine
    from .shadow import ShadowEngine, ShadowKernels  # only now, as it imports every record

    return ShadowKernels, ShadowEngine
