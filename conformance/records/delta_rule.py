"""The gated delta rule.

Budget: a token multiplies each column of a state by decay * (I - rate k k'), which makes no error
longer than decay times what it was. So the oracle carries a bound on the length of each column's
error, and adds what each token may lose. With s the length of the decayed column:

- The decay's relative error, times s. Its exponent has the errors of exp(a_log), of a sum, of the
  softplus and of a product. A decay below 2^-100 may be taken for zero.
- A key or query of fixed length, and a sum over one, each err by `_length_error`. Reading the
  column with a key has one of each, and the sum counts twice since its terms need not cancel.
- The change errs by the rate times that, and by the rate's own error. Writing it has the key's
  error again. Scaling and adding round the column twice.

No element errs by more than its column's length. Reading with the query is like reading with a key.
The norm passes an error on directly and through its root; then come the gate's error, the
products' and the rounding to the dtype. A slot that no token saves to must keep what it held.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from ...ops.definitions import DeltaRuleKernel
from ...ops.op import Arguments, Bound
from ...reference.ops.delta_rule import UNIT_EPS, DeltaRuleSpec
from ..harness import real_sizes as real
from ..harness.budget import U32, Expected, rounded_once, underflow_error
from ..harness.buffers import Buffers
from ..harness.record import Case, Record, Tensors
from .shared import recurrent
from .shared.recurrent import USES, Use, exp_error, sigmoid_error, silu_error
from .shared.values import DTYPES, LANES, activations, around, normal

_BY_TOKEN = "query", "key", "value", "a", "b", "z"
#: In C++: the tokens of a tile, and the columns that the widest tier updates and reads at once.
_TILE, _STRIPS = 32, (32, 128)
_SEQS_AT_ONCE = 128  # in Triton
_SEQUENCES_APART = 3
_LEAST_DECAY = 2.0**-100


@dataclass(frozen=True)
class DeltaRuleCase(Case):
    dtype: torch.dtype
    #: The tokens of each sequence.
    lengths: tuple[int, ...]
    key_dim: int
    value_dim: int
    key_heads: int = 1
    #: The value heads of each key head.
    group: int = 2
    eps: float = 1e-6
    #: That of the first sequence. The others take the later ones in turn.
    use: Use = "continues"
    extreme: bool = False
    #: How many times the batch has those sequences.
    repeats: int = 1
    #: Whether the states lie so far into their pool that their offsets overflow int32.
    far: bool = False


class DeltaRuleRecord(Record[DeltaRuleCase]):
    op = "delta_rule"

    def cases(self) -> Iterator[DeltaRuleCase]:
        for dtype in DTYPES:
            case = partial(DeltaRuleCase, dtype)
            yield case((), 8, 8)
            yield case((1, 0, 5, 1, 0), 12, 20, key_heads=2, group=3)
            sizes = around(*LANES, *_STRIPS)
            for key_dim, value_dim in zip(sizes, sizes[5:] + sizes[:5], strict=True):
                yield case((4, 1, 3), key_dim, value_dim, 2, eps=0.01, strided=True)
            for use in USES:
                yield case((1,), 6, 24, use=use)
                yield case((_TILE + 3,), 6, 40, group=1, use=use)
            yield case(tuple(around(_TILE)), 5, 17, use="forks")
            yield case((9, 1, 2), 128, 128, key_heads=2, group=1, strided=True)
            yield case((4, 1, 2, 14, 3), 20, 36, extreme=True)
        yield DeltaRuleCase(torch.bfloat16, (1, 2), 3, 5, group=1, repeats=_SEQS_AT_ONCE // 2 + 2)

    def large_cases(self) -> dict[str, DeltaRuleCase]:
        case, run = partial(DeltaRuleCase, torch.bfloat16), 2**9 + 3
        return {
            "tokens": case((run,), 4, 4, group=1, repeats=-(-real.TOKENS // run)),
            "sequences": case((1, 4), 4, 4, repeats=-(-real.SEQUENCES // 2)),
            "heads": case((5, 1), 8, 8, key_heads=real.HEADS // 2),
            "head size": case((5, 1), real.HEAD_DIM, real.HEAD_DIM, group=1),
        }

    def far_cases(self) -> dict[str, DeltaRuleCase]:
        case = partial(DeltaRuleCase, torch.bfloat16, (5, 1, 4), 8, 8)
        return {"slot index": case(far=True), "row offset": case(spread=True)}

    def in_each_format(self, case: DeltaRuleCase) -> Iterator[DeltaRuleCase]:
        return (replace(case, dtype=dtype) for dtype in DTYPES)

    def spec(self, case: DeltaRuleCase) -> DeltaRuleSpec:
        heads = case.key_heads, case.key_heads * case.group
        return DeltaRuleSpec(*heads, case.key_dim, case.value_dim, case.eps, case.dtype)

    def inputs(self, case: DeltaRuleCase, rng: torch.Generator) -> Tensors:
        """Some heads forget within a token or two, and others hardly at all."""
        lengths, heads = case.lengths * case.repeats, case.key_heads * case.group
        draw = partial(activations, rng, case.dtype, sum(lengths), extreme=case.extreme)
        single = partial(normal, rng, torch.float32)
        matrices = heads, case.key_dim, case.value_dim
        keys, values = (case.key_heads, case.key_dim), (heads, case.value_dim)
        shapes = keys, keys, values, (heads,), (heads,), values
        by_token = {n: draw(*shape) for n, shape in zip(_BY_TOKEN, shapes, strict=True)}
        # So that a token is extreme in several ways. The NaNs stay together, since one would last.
        for shift, tensor in enumerate(by_token.values()):
            tensor[:4] = tensor[:4].roll(shift, 0)
        return {
            **by_token,
            "a_log": single(heads, std=1.5) - 2,
            "dt_bias": single(heads),
            "weight": 1 + single(case.value_dim, std=0.25),
            **recurrent.slot_inputs(
                rng, lengths, case.use, lambda count: single(count, *matrices, std=0.5)
            ),
        }

    def bind(
        self, kernel: DeltaRuleKernel, case: DeltaRuleCase, inputs: Tensors, buffers: Buffers
    ) -> Bound:
        given = recurrent.unsaved_states(inputs, buffers, self.first_row(case))
        return self.bind_with(kernel, case, inputs, buffers, **given)

    def first_row(self, case: DeltaRuleCase) -> int:
        size = case.key_heads * case.group * case.key_dim * case.value_dim
        return -(-real.FAR_ELEMENTS // size) if case.far else 0

    def case_of(self, spec: DeltaRuleSpec, call: Arguments) -> DeltaRuleCase:
        lengths, group = tuple(call["query_lens"].tolist()), spec.value_heads // spec.key_heads
        sizes = spec.key_dim, spec.value_dim, spec.key_heads, group
        return DeltaRuleCase(spec.dtype, lengths, *sizes, spec.eps)

    def narrowed(self, call: Arguments) -> Arguments:
        return recurrent.without_unused_pool(call)

    def expected(self, case: DeltaRuleCase, inputs: Tensors) -> dict[str, Expected]:
        read, error, states = _recurrence(case, inputs)
        root = (read.square().mean(-1, keepdim=True) + case.eps).sqrt()
        through_root = error.square().mean(-1, keepdim=True).sqrt() / root
        error = error + read.abs() * (through_root + _length_error(case.value_dim) + 2 * U32)
        gain, z = inputs["weight"].double() / root, inputs["z"].double()
        error = gain.abs() * (error * silu(z).abs() + read.abs() * silu_error(z))
        return {"out": rounded_once(read * gain * silu(z), case.dtype, error), "states": states}

    def parts(self, case: DeltaRuleCase, inputs: Tensors) -> Iterator[tuple[Tensors, slice]]:
        """The last sequences, each alone: whole, and cut short."""
        for rows, slot in list(recurrent.runs(inputs))[-_SEQUENCES_APART:]:
            for length in sorted({rows.stop - rows.start, (rows.stop - rows.start + 1) // 2}):
                own = slice(rows.start, rows.start + length)
                alone = {
                    **{name: inputs[name][own] for name in _BY_TOKEN},
                    "loads": torch.tensor([slot], dtype=torch.int32),
                    "saves": torch.full((length,), -1),
                    "query_lens": torch.tensor([length], dtype=torch.int32),
                }
                yield {**inputs, **alone}, own


def _length_error(terms: int) -> float:
    """Relative: half of `sum_error` for terms of one sign, and then a root, a quotient and more."""
    return float(U32 * ((2 * terms) ** 0.5 + 6))


def _decays(inputs: Tensors) -> tuple[Tensor, Tensor]:
    """Each token's and head's decay, and the most that it errs by."""
    a_log, x = inputs["a_log"].double(), inputs["a"].double() + inputs["dt_bias"].double()
    step = softplus(x, threshold=torch.inf).where(x < 100, x)
    # x is rounded, and so is exp(-|x|), to which the softplus is no more sensitive than to x.
    step_error = U32 * x.abs() * x.sigmoid() + (-x.abs()).sigmoid() * exp_error(x) + 6 * U32 * step
    exponent = a_log.exp() * step
    relative = a_log.exp() * step_error + exponent * (exp_error(a_log) + U32) + exp_error(exponent)
    decay = (-exponent).exp()
    return decay, decay * relative + _LEAST_DECAY


def _recurrence(case: DeltaRuleCase, inputs: Tensors) -> tuple[Tensor, Tensor, Expected]:
    """What each query reads, the most that this errs by, and the states. Runs go side by side."""
    q, k = (inputs[name].double().repeat_interleave(case.group, 1) for name in ("query", "key"))
    q, k = (x / (x.square().sum(-1, keepdim=True) + UNIT_EPS).sqrt() for x in (q, k))
    q, v, b = q / case.key_dim**0.5, inputs["value"].double(), inputs["b"].double()[..., None]
    decay, decay_error = (x[..., None] for x in _decays(inputs))
    rate, rate_error, unit = b.sigmoid(), sigmoid_error(b), _length_error(case.key_dim)

    states, saves = inputs["states"].double(), inputs["saves"]
    budgets = states.new_zeros(*states.shape[:2], 1, 1)
    lengths, order = inputs["query_lens"].long().sort(descending=True)
    starts, loads = (inputs["query_lens"].cumsum(0) - inputs["query_lens"])[order], inputs["loads"]
    state = states.new_zeros(len(order), *states.shape[1:])
    state[loads[order] >= 0] = states[loads[order][loads[order] >= 0].long()]
    size = _column_lengths(state)
    error, read, read_error = torch.zeros_like(size), torch.zeros_like(v), torch.zeros_like(v)
    for step in range(max(case.lengths, default=0)):
        live = int((lengths > step).sum())
        t, state, size, error = starts[:live] + step, state[:live], size[:live], error[:live]
        state, decayed = decay[t, ..., None] * state, decay[t] * size
        missing = v[t] - (k[t, :, None] @ state)[:, :, 0]
        change = rate[t] * missing
        state = state + k[t, ..., None] * change[:, :, None]
        error = decay[t] * error + decay_error[t] * size + (3 * unit * rate[t] + 3 * U32) * decayed
        error += rate_error[t] * missing.abs() + (unit + 4 * U32) * change.abs()
        size = _column_lengths(state)
        read[t], read_error[t] = (q[t, :, None] @ state)[:, :, 0], error + 3 * unit * size
        saved = saves[t] >= 0
        states[saves[t][saved]] = state[saved]
        budgets[saves[t][saved]] = error[saved].nan_to_num(0, 0).amax(-1)[..., None, None]
    read_error *= q.norm(dim=-1, keepdim=True)
    return read, read_error, Expected(states, budgets + underflow_error(torch.float32))


def _column_lengths(states: Tensor) -> Tensor:
    return states.square().sum(-2).sqrt()


RECORD = DeltaRuleRecord()
