"""Opening a model: the quick checks first, the downloads next, and the weights last."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace

import torch

from ...reference.formats.kv_formats import kv_format
from ...registry import thread_count
from ..checkpoint.files import Checkpoint, refuse_adapter
from ..checkpoint.manifest import kv_scales, reconcile
from ..checkpoint.quantization import read_side_files
from ..checkpoint.source import Source
from ..models.common.config import ModelConfig, converted_to, read_config
from ..parallel.join import joined
from ..parallel.place import Place, place_for
from ..planning import report
from ..planning.kernels import Kernels
from ..planning.options import Options
from ..planning.placement import device_for
from ..planning.plan import Plan, make_plan
from ..runtime.decoder import Decoder
from ..runtime.engine import Engine
from ..text.chat import ChatTemplate
from ..text.generation import read_generation
from ..text.prompts import PromptEncoder
from ..text.tokenizer import Tokenizer
from ..text.tokenizer_files import read_tokenizer
from .calibration import calibrate
from .loader import load_weights


class Model:
    """A model whose config has been read and planned for. No weights have been fetched yet."""

    def __init__(
        self, model: str | os.PathLike[str], options: Options, place: Place | None = None
    ) -> None:
        self._place = place or place_for(options.tensor_parallel_size)
        device = device_for(options.device, self._place)
        kernels, self._engine_class = _classes(options.debug)
        self._kernels = kernels(options.backend, options.op_backends, device)
        self._source = Source(model)
        refuse_adapter(self._source)
        raw = self._source.read_json("config.json")
        config = read_config(raw, read_side_files(self._source, raw))
        config = converted_to(config, options.quantization)
        self.plan = self._plan(config, options)

    def prompts(self) -> PromptEncoder:
        """Lets a prompt be checked before the weights load."""
        return replace(self._prompts, max_model_len=self.plan.max_model_len)

    def load(self) -> Engine:
        """On a rank other than 0 this does not return: it serves rank 0, and then exits."""
        self.plan.check_memory()
        tokenizer, options = self._prompts.tokenizer, self.plan.options
        checkpoint = Checkpoint(self._source)
        config = reconcile(self.plan.config.whole, checkpoint)
        scales = None
        if kv_format(options.kv_cache_dtype).quantized:
            scales = [kv_scales(checkpoint, layer) for layer in range(len(config.layers))]
        self.plan = self._plan(config, options, scales)
        self.plan.check_memory()
        # torch counts the machine's cores, and its idle threads would spend a container's quota.
        if thread_count() < torch.get_num_threads():
            torch.set_num_threads(thread_count())
        with (
            joined(self.plan) as (plan, ranks),
            torch.inference_mode(False),
            torch.device("cpu"),
            torch.autocast(plan.device.type, enabled=False),
        ):
            self.plan = plan
            if not plan.place.rank:
                report.log_start(plan, self._prompts.generation.defaults)
            decoder = Decoder(plan.config, plan.dtype, self._kernels, ranks)
            load_weights(decoder, checkpoint, self._kernels)
            calibrate(decoder, self._kernels, plan.kv, tokenizer)
            return self._engine_class(plan, decoder, self._kernels, self.prompts())

    def _plan(
        self,
        config: ModelConfig,
        options: Options,
        scales: Sequence[tuple[float, float] | None] | None = None,
    ) -> Plan:
        plan = make_plan(self._source.name, config, options, self._kernels, self._place, scales)
        # Shadow mode keeps a copy of the weights as they were before packing.
        copies = plan.weight_bytes if options.debug else 0
        return replace(plan, working_bytes=plan.working_bytes + copies)

    @functools.cached_property
    def _prompts(self) -> PromptEncoder:
        source, plan = self._source, self.plan
        tokenizer = Tokenizer(source, read_tokenizer(source))
        vocab_size, template = plan.config.vocab_size, ChatTemplate(tokenizer)
        generation = read_generation(source, tokenizer, vocab_size, plan.options.generation_config)
        return PromptEncoder(tokenizer, template, generation, vocab_size, plan.max_model_len)


def _classes(debug: str | None) -> tuple[type[Kernels], type[Engine]]:
    if not debug:
        return Kernels, Engine
    from .shadow import ShadowEngine, ShadowKernels  # only now, as it imports every record

    return ShadowKernels, ShadowEngine
