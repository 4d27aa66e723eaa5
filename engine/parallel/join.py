"""Brings the ranks together, and settles the plan that they all follow."""

import hashlib
import itertools
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch

from ...registry.errors import RankError
from ..planning.plan import Plan
from . import pulse
from .cores import confine, core_sets
from .gloo import dist
from .ranks import Ranks
from .workers import Workers

_ARRIVING = timedelta(days=1)  # a rank on another machine may still be downloading
_POLLS_A_BEAT = 20
_launches = itertools.count()


@contextmanager
def joined(plan: Plan) -> Iterator[tuple[Plan, Ranks | None]]:
    """If the body fails, the other ranks are let go."""
    place, workers, ranks = plan.place, None, None
    if place.ranks == 1:
        yield plan, None
        return
    try:
        if place.launched:
            store = _launcher_store(plan)
        else:
            workers = None if place.rank else Workers(plan.model, plan.options, place)
            meeting = workers.meeting if workers else place.meeting
            store = dist.FileStore(f"{meeting}/store", -1)
        plan = _agreed(plan, _exchange(store, plan, workers))
        ranks = Ranks(store, place, plan.device, workers)
        yield plan, ranks
    except BaseException as error:
        if ranks:
            ranks.fail(f"rank {place.rank} left with {type(error).__name__}")
            ranks.close()
        if workers:
            workers.stop(patience=0)
        raise


def _launcher_store(plan: Plan) -> Any:
    place = plan.place
    if place.local_ranks > 1 and (cores := core_sets(place.local_ranks)):
        own = cores[place.local_rank]
        confine(own, min(len(own), torch.get_num_threads()))
    store = next(dist.rendezvous("env://", timeout=_ARRIVING))[0]
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    return dist.PrefixStore(f"verikern/{attempt}/{next(_launches)}", store)


def _exchange(store: Any, plan: Plan, workers: Workers | None) -> list[dict[str, Any]]:
    model, keys = plan.description, [f"plan/{rank}" for rank in range(plan.place.ranks)]
    own = plan.options.as_data()
    # Every rank runs the router for itself, and must round as the others do.
    routers = (s for s in plan.selections if s.spec.op in ("rms_norm", "linear", "route"))
    shared = {
        "kernels": sorted({selection.require().id for selection in routers}),
        "models": f"{model.model_type} {hashlib.sha256(repr(model).encode()).hexdigest()[:8]}",
        "weight formats": sorted({one.name for one in plan.weights.formats.values() if one}),
        "dtypes": str(plan.dtype),
        "KV formats": [state.name for state in plan.cache.states],
        **{name: own[name] for name in ("max_num_seqs", "max_num_batched_tokens")},
    }
    note = {"shared": shared, "blocks": plan.num_blocks, "length": plan.max_model_len}
    store.set(keys[plan.place.rank], json.dumps(note))
    _await_arrival(store, keys, workers)
    return [json.loads(store.get(key)) for key in keys]


def _await_arrival(store: Any, keys: list[str], workers: Workers | None) -> None:
    """There is no pulse yet, so the system is asked about our own workers."""
    polls_suspended = 0
    while not store.check(keys):
        time.sleep(pulse.BEAT_SECONDS / _POLLS_A_BEAT)
        if not workers:
            continue
        if why := workers.why_ended():
            raise RankError(why)
        rank = workers.suspended()
        polls_suspended = polls_suspended + 1 if rank else 0
        if rank and polls_suspended >= pulse.SILENT_BEATS * _POLLS_A_BEAT:
            raise RankError(pulse.silence(rank, pulse.SILENT_BEATS))


def _agreed(plan: Plan, notes: list[dict[str, Any]]) -> Plan:
    for rank, note in enumerate(notes):
        for name, value in notes[0]["shared"].items():
            if (other := note["shared"][name]) != value:
                raise ValueError(f"ranks 0 and {rank} have different {name}: {value} and {other}")
    blocks, length = (min(note[name] for note in notes) for name in ("blocks", "length"))
    return replace(plan, num_blocks=blocks, max_model_len=length)
