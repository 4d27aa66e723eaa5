"""The gated delta rule.

Budget: a token multiplies each column of a state by decay * (I - rate k k'), which makes no error
longer than decay times what it was. So the oracle carries a bound on the length of each column's
error, and adds what each token may lose. With s the length of the decayed column:

- The decay's relative error, times s. Its exponent has the errors of exp(a_log), of a sum, of the
  softplus and of a product. A decay below 2^-100 may be taken for zero.
- A key or query of fixed length, and a sum over one, each err by `length_error`. Reading the
  column with a key has one of each, and the sum counts twice since its terms need not cancel.
- The change errs by the rate times that, and by the rate's own error. Writing it has the key's
  error again. Scaling and adding round the column twice.

No element errs by more than its column's length. Reading with the query is like reading with a key.
The norm passes an error on directly and through its root; then come the gate's error, the
products' and the rounding to the dtype. A slot that no token saves to must keep what it held.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu

from ...ops.definitions import DeltaRuleKernel
from ...ops.op import Arguments, Bound
from ...reference.ops.delta_rule import UNIT_EPS, DeltaRuleSpec
from ..harness import real_sizes as real
from ..harness.budget import U32, Expected, rounded_once, underflow_error
from ..harness.buffers import Buffers
from ..harness.record import Case, Record, Tensors
from .shared import recurrent
from .shared.recurrent import USES, Use, length_error, sigmoid_error, silu_error
from .shared.values import DTYPES, EACH_DTYPE, LANES, activations, around, normal

_BY_TOKEN = "query", "key", "value", "a", "b", "z"
#: In C++: the tokens of a tile, and the columns that the widest tier updates and reads at once.
_TILE, _STRIPS = 32, (32, 128)
_SEQS_AT_ONCE = 128  # in Triton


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
    formats = EACH_DTYPE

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
        recurrent.mix_extremes(by_token)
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
        root, error = recurrent.through_norm(read, error, case.eps)
        gain, z = inputs["weight"].double() / root, inputs["z"].double()
        error = gain.abs() * (error * silu(z).abs() + read.abs() * silu_error(z))
        return {"out": rounded_once(read * gain * silu(z), case.dtype, error), "states": states}

    def parts(self, case: DeltaRuleCase, inputs: Tensors) -> Iterator[tuple[Tensors, slice]]:
        return recurrent.last_runs_alone(inputs, _BY_TOKEN)


def _recurrence(case: DeltaRuleCase, inputs: Tensors) -> tuple[Tensor, Tensor, Expected]:
    """What each query reads, the most that this errs by, and the states."""
    q, k = (inputs[name].double().repeat_interleave(case.group, 1) for name in ("query", "key"))
    q, k = (x / (x.square().sum(-1, keepdim=True) + UNIT_EPS).sqrt() for x in (q, k))
    q, v, b = q / case.key_dim**0.5, inputs["value"].double(), inputs["b"].double()[..., None]
    steps = recurrent.steps(inputs["a"], inputs["dt_bias"])
    decay, decay_error = (x[..., None] for x in recurrent.decays(inputs["a_log"], *steps))
    rate, rate_error, unit = b.sigmoid(), sigmoid_error(b), length_error(case.key_dim)

    states, saves = inputs["states"].double(), inputs["saves"]
    budgets = states.new_zeros(*states.shape[:2], 1, 1)
    state, turns = recurrent.side_by_side(states, inputs)
    size = _column_lengths(state)
    error, read, read_error = torch.zeros_like(size), torch.zeros_like(v), torch.zeros_like(v)
    for t in turns:
        state, size, error = state[: len(t)], size[: len(t)], error[: len(t)]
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
