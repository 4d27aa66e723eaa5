"""Mamba-2's scan.

Budget: no element of a state depends on another, so the oracle carries a bound on each one's error.
A token multiplies that by the decay, and adds what it may lose itself:

- The decay's error, times the element. Its exponent has the errors of exp(a_log), of the step and
  of a product. The step has those of a sum and of the softplus, and its limits are rounded.
- The step's error, times b x.
- The rounding of the three products, and of their sum.

Reading with c passes those errors on, and has its own products' and sum's. Then come the gate's
error, the norm, which passes an error on directly and through its root, and the rounding to the
dtype. A slot that no token saves to must keep what it held.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu

from ...ops.definitions import SelectiveScanKernel
from ...ops.op import Arguments, Bound
from ...reference.ops.selective_scan import SelectiveScanSpec
from ..harness import real_sizes as real
from ..harness.budget import U32, Expected, rounded_once, sum_error, underflow_error
from ..harness.buffers import Buffers
from ..harness.record import Case, Record, Tensors
from .shared import recurrent
from .shared.recurrent import USES, Use, silu_error
from .shared.values import DTYPES, EACH_DTYPE, LANES, activations, around, normal

_BY_TOKEN = "x", "b", "c", "dt", "z"
#: In C++: the tokens of a tile, and the columns that the widest tier holds in registers.
_TILE, _PATCH = 32, 32
_SEQS_AT_ONCE = 128  # in Triton
#: The result is a product of x, b, c, dt and z, and the norm squares it.
_DEGREE = 5


@dataclass(frozen=True)
class SelectiveScanCase(Case):
    dtype: torch.dtype
    #: The tokens of each sequence.
    lengths: tuple[int, ...]
    state_dim: int
    head_dim: int
    groups: int = 1
    #: The heads of each group.
    group: int = 2
    eps: float = 1e-5
    min_step: float = 0.0
    max_step: float | None = None
    #: That of the first sequence. The others take the later ones in turn.
    use: Use = "continues"
    extreme: bool = False
    #: How many times the batch has those sequences.
    repeats: int = 1
    #: Whether the states lie so far into their pool that their offsets overflow int32.
    far: bool = False


class SelectiveScanRecord(Record[SelectiveScanCase]):
    op = "selective_scan"
    formats = EACH_DTYPE

    def cases(self) -> Iterator[SelectiveScanCase]:
        for dtype in DTYPES:
            case = partial(SelectiveScanCase, dtype)
            yield case((), 8, 8)
            yield case((1, 0, 5, 1, 0), 12, 20, groups=2, group=3)
            sizes = around(*LANES, _PATCH, 2 * _PATCH)
            for state_dim, head_dim in zip(sizes, sizes[5:] + sizes[:5], strict=True):
                yield case(
                    (4, 1, 3), state_dim, head_dim, 2, 2, 0.01, 0.3, max_step=1.1, strided=True
                )
            for use in USES:
                yield case((1,), 6, 24, use=use)
                yield case((_TILE + 3,), 10, 40, group=1, use=use)
            yield case(tuple(around(_TILE)), 5, 17, use="forks")
            yield case((9, 1, 2), 128, 64, strided=True)
            yield case((4, 1, 2, 14, 3), 20, 36, extreme=True)
        repeats = _SEQS_AT_ONCE // 2 + 2
        yield SelectiveScanCase(torch.bfloat16, (1, 2), 3, 5, group=1, repeats=repeats)

    def large_cases(self) -> dict[str, SelectiveScanCase]:
        case, run = partial(SelectiveScanCase, torch.bfloat16), 2**9 + 3
        return {
            "tokens": case((run,), 4, 4, group=1, repeats=-(-real.TOKENS // run)),
            "sequences": case((1, 4), 4, 4, repeats=-(-real.SEQUENCES // 2)),
            "heads": case((5, 1), 8, 64, group=real.HEADS),
            "head size": case((5, 1), real.HEAD_DIM, real.HEAD_DIM, group=1),
        }

    def far_cases(self) -> dict[str, SelectiveScanCase]:
        case = partial(SelectiveScanCase, torch.bfloat16, (5, 1, 4), 8, 8)
        return {"slot index": case(far=True), "row offset": case(spread=True)}

    def spec(self, case: SelectiveScanCase) -> SelectiveScanSpec:
        sizes = case.groups * case.group, case.head_dim, case.groups, case.state_dim
        return SelectiveScanSpec(*sizes, case.eps, case.dtype, case.min_step, case.max_step)

    def inputs(self, case: SelectiveScanCase, rng: torch.Generator) -> Tensors:
        """Some heads forget within a token or two, and others hardly at all."""
        lengths, heads = case.lengths * case.repeats, case.groups * case.group
        draw = partial(
            activations, rng, case.dtype, sum(lengths), extreme=case.extreme, degree=_DEGREE
        )
        single = partial(normal, rng, torch.float32)
        matrices = heads, case.state_dim, case.head_dim
        features, shared = (heads, case.head_dim), (case.groups, case.state_dim)
        shapes = features, shared, shared, (heads,), features
        by_token = {n: draw(*shape) for n, shape in zip(_BY_TOKEN, shapes, strict=True)}
        recurrent.mix_extremes(by_token)
        return {
            **by_token,
            "a_log": single(heads, std=1.5) - 2,
            "dt_bias": single(heads),
            "d": single(heads),
            "weight": 1 + single(*features, std=0.25),
            **recurrent.slot_inputs(
                rng, lengths, case.use, lambda count: single(count, *matrices, std=0.5)
            ),
        }

    def bind(
        self,
        kernel: SelectiveScanKernel,
        case: SelectiveScanCase,
        inputs: Tensors,
        buffers: Buffers,
    ) -> Bound:
        given = recurrent.unsaved_states(inputs, buffers, self.first_row(case))
        return self.bind_with(kernel, case, inputs, buffers, **given)

    def first_row(self, case: SelectiveScanCase) -> int:
        size = case.groups * case.group * case.state_dim * case.head_dim
        return -(-real.FAR_ELEMENTS // size) if case.far else 0

    def case_of(self, spec: SelectiveScanSpec, call: Arguments) -> SelectiveScanCase:
        lengths = tuple(call["query_lens"].tolist())
        sizes = spec.state_dim, spec.head_dim, spec.groups, spec.heads // spec.groups
        limits = spec.min_step, spec.max_step
        return SelectiveScanCase(spec.dtype, lengths, *sizes, spec.eps, *limits)

    def narrowed(self, call: Arguments) -> Arguments:
        return recurrent.without_unused_pool(call)

    def expected(self, case: SelectiveScanCase, inputs: Tensors) -> dict[str, Expected]:
        read, error, states = _recurrence(self.spec(case), inputs)
        z, weight = inputs["z"].double(), inputs["weight"].double()
        gated, error = read * silu(z), error * silu(z).abs() + read.abs() * silu_error(z)
        by_group = len(z), case.groups, case.group * case.head_dim
        root, error = recurrent.through_norm(gated.view(by_group), error.view(by_group), case.eps)
        normed, error = ((one.view(by_group) / root).view_as(z) for one in (gated, error))
        out = rounded_once(normed * weight, case.dtype, error * weight.abs())
        return {"out": out, "states": states}

    def parts(self, case: SelectiveScanCase, inputs: Tensors) -> Iterator[tuple[Tensors, slice]]:
        return recurrent.last_runs_alone(inputs, _BY_TOKEN)


def _recurrence(spec: SelectiveScanSpec, inputs: Tensors) -> tuple[Tensor, Tensor, Expected]:
    """c @ S + d x for each token, the most that this errs by, and the states."""
    group, x = spec.heads // spec.groups, inputs["x"].double()
    b, c = (inputs[name].double().repeat_interleave(group, 1)[..., None] for name in "bc")
    step, step_error = recurrent.steps(inputs["dt"], inputs["dt_bias"])
    step = step.clamp(*spec.step_limits)
    step_error = step_error.maximum(U32 * step)
    decay, decay_error = recurrent.decays(inputs["a_log"], step, step_error)
    step, step_error, decay, decay_error = (
        one[..., None, None] for one in (step, step_error, decay, decay_error)
    )

    states, saves = inputs["states"].double(), inputs["saves"]
    budgets = states.new_zeros(*states.shape[:-1], 1)
    state, turns = recurrent.side_by_side(states, inputs)
    error, read_error = torch.zeros_like(state), torch.zeros_like(x)
    read = inputs["d"].double()[:, None] * x
    for t in turns:
        state, error, outer = state[: len(t)], error[: len(t)], b[t] * x[t, :, None]
        error = decay[t] * error + (decay_error[t] + U32 * decay[t]) * state.abs()
        state = decay[t] * state + step[t] * outer
        error += (step_error[t] + 2 * U32 * step[t]) * outer.abs() + U32 * state.abs()
        terms = torch.cat([c[t] * state, read[t, :, None]], 2)
        read[t] = terms.sum(2)
        read_error[t] = (c[t].abs() * error).sum(2) + U32 * terms.abs().sum(2)
        read_error[t] += sum_error(terms.shape[2], terms.square().sum(2), read[t])
        saved = saves[t] >= 0
        states[saves[t][saved]] = state[saved]
        budgets[saves[t][saved]] = error[saved].nan_to_num(0, 0).amax(-1, keepdim=True)
    return read, read_error, Expected(states, budgets + underflow_error(torch.float32))


RECORD = SelectiveScanRecord()
