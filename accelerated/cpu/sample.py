from torch import Tensor

from ...reference.ops.sample import SampleSpec
from ..sampling import Buffers, FusedSampler, Plan
from ..tensors import rows
from .call import Native


class Sample(Native, FusedSampler):
    spec: SampleSpec

    def launch(self, logits: Tensor, plan: Plan, buffers: Buffers) -> None:
        spec, count = self.spec, len(buffers.tokens)
        self.call(
            "SampleArgs",
            logits=rows("logits", logits, spec.dtype, count, spec.vocab_size),
            **buffers._asdict(),
            rows=count,
            vocab_size=spec.vocab_size,
            edit_count=plan.edit_count,
            mask_words=plan.mask_words,
            top_count=plan.top_count,
            dtype=spec.dtype,
        )()
