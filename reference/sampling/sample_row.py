"""What the sampler remembers of one completion."""

import math
from collections.abc import Collection, Sequence

import torch

from . import noise
from .sampling_params import SamplingParams, integer, normal_fp32, token_ids
from .token_edits import Terms, TokenEdits


def draw_seeds(count: int) -> list[int]:
    """Seeds for unseeded requests, from torch's CPU generator."""
    return torch.randint(2**63 - 1, (count,), device="cpu").tolist()


class SampleRow:
    """One completion's parameters, seed and history. Token ids are checked as they come in.

    `index` tells a request's completions apart. The seed is `seed`, else that of `params`, else
    drawn from torch's generator. `bad_word_ids` is `params.bad_words`, tokenized.

    The reference works from the history. The fused kernels read `edits`, which `append` keeps up
    to date, and which is None if no parameter singles out tokens. All of them read `mask`.
    """

    def __init__(
        self,
        params: SamplingParams,
        vocab_size: int,
        prompt_token_ids: Sequence[int] = (),
        *,
        index: int = 0,
        seed: int | None = None,
        eos_token_ids: Collection[int] = (),
        bad_word_ids: Sequence[Sequence[int]] = (),
    ) -> None:
        if not isinstance(params, SamplingParams):
            raise ValueError(f"params must be SamplingParams, not {type(params).__name__}")
        if params.bad_words and not bad_word_ids:
            raise ValueError("bad_words needs a tokenizer; use LLM, or ban ids with logit_bias")
        self.params, self.vocab_size = params, vocab_size
        if seed is None:
            seed = draw_seeds(1)[0] if params.seed is None else params.seed
        self.seed = integer("seed", seed, -(2**63), 2**64 - 1)
        self._completion_key = noise.completion_key(self.seed, index)
        #: Selects the noise of the next draw. `append` advances it.
        self.position = 0
        self.output: list[int] = []
        self._mask: bytes | None = None

        self.prompt = self._ids("prompt_token_ids", prompt_token_ids)
        self.allowed = self._ids("allowed_token_ids", params.allowed_token_ids)
        self.stop_ids = self._ids("stop_token_ids", params.stop_token_ids)
        self.stop_ids |= self._ids("eos_token_ids", eos_token_ids)
        self.bad_words = [token_ids("bad_words", word, vocab_size) for word in bad_word_ids]
        if not all(self.bad_words):
            raise ValueError("bad_words has a word with no tokens")

        #: The tokens that would finish a bad word now.
        self._finishing: set[int] = set()
        self.edits: TokenEdits | None = None
        self._penalizes = bool(
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        )
        bans = self.allowed or self.bad_words or params.min_tokens
        if bans or self._penalizes or params.logit_bias:
            self._start_edits()

    @property
    def key(self) -> int:
        """The 64-bit key of the next draw's noise."""
        return noise.derive(self._completion_key, self.position)

    @property
    def mask(self) -> bytes | None:
        """If set, the next draw may give token t only if bit t % 8 of byte t // 8 is 1.

        Whoever follows the grammar sets it before each draw. Bits past the vocabulary mean nothing.
        """
        return self._mask

    @mask.setter
    def mask(self, mask: bytes | None) -> None:
        size = -(-self.vocab_size // 8)
        if mask is not None and (type(mask) is not bytes or len(mask) != size):
            raise ValueError(f"a mask must be {size} bytes, with a bit for each token")
        self._mask = mask

    def append(self, token_id: int) -> None:
        """Records the completion's next token."""
        token = integer("each token id in output_token_ids", token_id, 0, self.vocab_size - 1)
        self.output.append(token)
        self.position += 1
        if self.edits is None:
            return
        before, self._finishing = self._finishing, self._finishing_a_bad_word()
        changed = before ^ self._finishing
        if len(self.output) == self.params.min_tokens:
            changed |= self.stop_ids
        if self._penalizes:
            self._counts[token] = self._counts.get(token, 0) + 1
            changed.add(token)
        for edited in changed & self.allowed if self.allowed else changed:
            self.edits.set(edited, self._terms(edited))

    def _ids(self, name: str, ids: Collection[int] | None) -> frozenset[int]:
        absent = ids is None or (type(ids) is tuple and not ids)
        return frozenset(() if absent else token_ids(name, ids, self.vocab_size))

    def _start_edits(self) -> None:
        self._counts: dict[int, int] = {}
        self._bias = dict(self.params.logit_bias or {})
        self._repetition = normal_fp32(self.params.repetition_penalty)
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for word in self.bad_words:
            self._endings.setdefault(word[:-1], []).append(word[-1])
        self._always_banned = set(self._endings.pop((), ()))
        #: By their last token, the lengths of the bad words' beginnings.
        self._prefix_lengths: dict[int, set[int]] = {}
        for prefix in self._endings:
            self._prefix_lengths.setdefault(prefix[-1], set()).add(len(prefix))
        tokens = self._always_banned | self._ids("logit_bias", list(self._bias))
        if self.params.min_tokens:
            tokens |= self.stop_ids
        if self._repetition != 1:
            tokens |= self.prompt
        # With allowed_token_ids the table lists exactly those, and the kernels ban the rest.
        self.edits = TokenEdits(self.allowed or tokens, self._terms)

    def _finishing_a_bad_word(self) -> set[int]:
        output, tokens = self.output, set[int]()
        for length in self._prefix_lengths.get(output[-1], ()):
            if length <= len(output):
                tokens.update(self._endings.get(tuple(output[-length:]), ()))
        return tokens

    def _terms(self, token: int) -> Terms:
        params, count = self.params, self._counts.get(token, 0)
        too_early = token in self.stop_ids and len(self.output) < params.min_tokens
        banned = too_early or token in self._always_banned or token in self._finishing
        return (
            -math.inf if banned else self._bias.get(token, 0.0),
            self._repetition if count or token in self.prompt else 1.0,
            params.frequency_penalty * count + params.presence_penalty if count else 0.0,
        )
