"""debug="shadow": the same decoder and engine, on kernels whose every call is checked."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ...conformance.shadow import Shadow, watch
from ...registry import Spec
from ...registry.forks import fork_safe_lock
from ..planning.kernels import Kernels
from ..planning.plan import Plan
from ..runtime.decoder import Decoder
from ..runtime.engine import Engine
from ..runtime.request import Request
from ..text.prompts import PromptEncoder

_logger = logging.getLogger("verikern")


class ShadowKernels(Kernels):
    def __init__(
        self, backend: str, op_backends: Mapping[str, str] | None, device: torch.device
    ) -> None:
        super().__init__(backend, op_backends, device)
        self.shadow = Shadow()

    def build(self, spec: Spec, role: str, layer: int | None) -> Any:
        watched = watch(self.select(spec).require(), spec, role, self.shadow)
        watched.layer = layer
        return watched


class ShadowEngine(Engine):
    """Counts the steps, and logs the report whenever its callers have all finished."""

    def __init__(
        self, plan: Plan, decoder: Decoder, kernels: ShadowKernels, prompts: PromptEncoder
    ) -> None:
        super().__init__(plan, decoder, kernels, prompts)
        self.shadow = kernels.shadow
        self.shadow.started, self._logged_step = True, 0
        self._stepping = fork_safe_lock()

    def step(self) -> int:
        with self._stepping:
            self.shadow.step += 1
            if not (tokens := super().step()):
                self.shadow.step -= 1
            return tokens

    def abort(self, requests: Iterable[Request]) -> None:
        super().abort(requests)
        if not self._live and self.shadow.step > self._logged_step:
            self._logged_step = self.shadow.step
            _logger.info("\n%s", self.shadow.report())
