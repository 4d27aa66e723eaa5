"""The scheduler, pages and pool under random loads, with every page audited at every step."""

import random
from collections import Counter

import pytest
from counting import lines_run

from verikern.engine.cache.pool import BlockPool
from verikern.engine.cache.retention import NO_BLOCK, Pages
from verikern.engine.cache.sequences import Cache, Sequence
from verikern.engine.runtime.scheduler import Scheduler

WINDOWS = [[None], [None, None], [1], [5], [8], [None, 6], [9, 9, None], [3, 12]]


class Simulation:
    """Stands in for the model. A slot holds its group and all the tokens up to its own."""

    def __init__(self, windows, blocks, block_size, chunk=64, seqs=8, prefix_caching=True):
        self.windows = windows
        self.cache = Cache(blocks, block_size, map(Pages, windows), prefix_caching)
        self.scheduler = Scheduler(self.cache, chunk, seqs)
        self.slots, self.lengths = {}, {}
        self.computed = 0

    def add(self, tokens, length, client=None, brief=False):
        return self.call([tokens], length, client, brief)[0]

    def call(self, prompts, length, client=None, brief=False):
        seqs = [Sequence(tokens) for tokens in prompts]
        self.lengths |= dict.fromkeys(seqs, length)
        self.scheduler.add(seqs, client, brief=brief)
        return seqs

    def remove(self, seq):
        del self.lengths[seq]
        self.scheduler.remove(seq)

    def step(self, rng):
        batch = self.scheduler.schedule()
        assert batch, "there is work, but none was scheduled"
        assert min(batch.values()) > 0 and sum(batch.values()) <= self.scheduler.max_tokens
        assert len(self.scheduler.running) <= self.scheduler.max_seqs
        for seq, count in batch.items():
            for slot, content in self._slots(
                seq, seq.computed + count, lambda _, s=seq: s.computed
            ):
                assert self.cache.pool.holders[slot[0]] == 1, "a shared block was written"
                self.slots[slot] = content
        for seq, count in batch.items():
            self._assert_readable(seq, seq.computed + count)
            self.cache.commit(seq, count)
            self.computed += count
            if seq.computed == len(seq.tokens):
                seq.tokens.append(rng.randrange(2))
                if len(seq.tokens) == self.lengths[seq]:
                    self.remove(seq)
        self.audit()
        return batch

    def finish(self, rng):
        # A step may have one token, and a preempted sequence computes its tokens again.
        for _ in range(2 * sum(self.lengths.values())):
            if self.lengths:
                self.step(rng)
        assert not self.lengths
        pool = self.cache.pool
        assert sorted(pool.allocate() for _ in range(pool.available)) == [*range(pool.num_blocks)]

    def audit(self):
        scheduler, size = self.scheduler, self.cache.block_size
        assert Counter([*scheduler.running, *scheduler.waiting]) == Counter(list(self.lengths))
        assert not any(seq.tables or seq.computed for seq in scheduler.waiting)
        held = Counter()
        for seq in scheduler.running:
            self._assert_readable(seq, seq.computed)
            for table, window in zip(seq.tables, self.windows, strict=True):
                behind = _first_seen(seq.computed, window) // size
                assert len(table) == -(-seq.computed // size)
                assert table[:behind] == [NO_BLOCK] * behind and NO_BLOCK not in table[behind:]
                held.update(table[behind:])
        assert held == self.cache.pool.holders

    def _assert_readable(self, seq, end):
        for slot, content in self._slots(seq, end, lambda w: _first_seen(seq.computed, w)):
            assert self.slots[slot] == content

    def _slots(self, seq, end, start_for):
        size = self.cache.block_size
        for group, (table, window) in enumerate(zip(seq.tables, self.windows, strict=True)):
            for p in range(start_for(window), end):
                yield (table[p // size], p % size), (group, seq.tokens[: p + 1])


def _first_seen(position, window):
    return max(0, position - window + 1) if window else 0


@pytest.mark.parametrize("windows", WINDOWS, ids=str)
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_random_loads_down_to_the_smallest_cache(windows, prefix_caching):
    preemptions = hits = 0
    for seed in range(40):
        print("seed", seed)
        rng, longest = random.Random(seed), 36
        size, chunk = rng.choice([1, 2, 4]), rng.choice([1, 3, 4, 9, 64])
        least = sum(Pages(window).peak(longest, chunk, size) for window in windows)
        blocks = least + rng.choice([0, 0, 1, least, 8 * least])
        sim = Simulation(windows, blocks, size, chunk, rng.choice([1, 3, 8]), prefix_caching)
        stems = [rng.choices(range(2), k=longest) for _ in range(2)]
        for _ in range(12):
            prompt = rng.choice(stems)[: rng.randrange(1, longest)]
            length, copies = rng.randint(len(prompt) + 1, longest), rng.choice([1, 1, 3])
            sim.call(
                [prompt] * copies,
                length,
                rng.randrange(3),
                copies == 1 and length - len(prompt) < 4,
            )
            for _ in range(rng.choice([0, 0, 1, 6])):
                if sim.lengths:
                    waiting = set(sim.scheduler.waiting)
                    hits += sum(s in waiting and s.computed > n for s, n in sim.step(rng).items())
            if sim.lengths and rng.random() < 0.15:
                sim.remove(rng.choice(list(sim.lengths)))
                sim.audit()
        sim.finish(rng)
        preemptions += sim.scheduler.preemptions
    assert bool(hits) == prefix_caching
    assert preemptions or windows == [1]


@pytest.mark.parametrize("windows", [[None], [None, 6]], ids=str)
def test_a_prefix_that_arrives_many_times_at_once_is_computed_once(windows):
    sim = Simulation(windows, blocks=100, block_size=4, chunk=8)
    for last in range(5):
        sim.add([*range(20), last], 22)
    sim.finish(random.Random(0))
    assert sim.computed == 20 + 5


def test_equal_blocks_after_different_starts_are_not_shared():
    sim = Simulation([2], blocks=100, block_size=2)
    for first in range(2):
        sim.add([first, 9, 5, 5, 5, 5, 5], 8)
        sim.finish(random.Random(0)) if first else sim.step(random.Random(0))
    assert sim.computed == 14


def test_the_newest_sequence_is_preempted_and_is_the_first_to_return():
    sim, rng = Simulation([None], blocks=4, block_size=2, prefix_caching=False), random.Random(0)
    oldest, newest, queued = (sim.add([token] * 4, 7) for token in range(3))
    assert sim.step(rng) == {oldest: 4, newest: 4}
    assert sim.step(rng) == {oldest: 1}
    assert sim.scheduler.waiting == {newest, queued}
    assert [sim.step(rng) for _ in range(2)] == [{oldest: 1}, {newest: 5}]


def test_the_pool_reuses_memory_first_and_evicts_the_longest_idle_last():
    pool = BlockPool(4)
    plain, older, newer = (pool.allocate() for _ in range(3))
    pool.publish(older, "older")
    pool.publish(newer, "newer")
    for block in (plain, older, newer):
        pool.release(block)
    assert [pool.allocate() for _ in range(3)] == [plain, 3, older]
    assert "older" not in pool
    assert pool.share("newer") == newer
    assert pool.available == 0


def step_costs(blocks, prompts, steps=8):
    """Of the steps after the first, in which sequences are admitted and their prompts hashed."""
    scheduler = Scheduler(Cache(blocks, 4, [Pages(), Pages(16)], True), max_tokens=32, max_seqs=4)
    scheduler.add(map(Sequence, prompts))

    def step():
        for seq, count in scheduler.schedule().items():
            scheduler.cache.commit(seq, count)
            seq.tokens += [0] * (seq.computed == len(seq.tokens))

    step()
    costs = [lines_run(step) for _ in range(steps)]
    assert scheduler.running and scheduler.waiting
    return costs


@pytest.mark.parametrize(
    "load",
    [
        lambda scale: (100, [[index] * 6 for index in range(200 * scale)]),
        lambda scale: (2000, [[1] * 400 * scale, [2]]),
        lambda scale: (100 * scale + 13, [[1] * 6, [2] * 400 * scale]),
    ],
    ids=["a long queue", "a long prefill", "a long prompt that waits for blocks"],
)
def test_a_step_costs_the_same_at_ten_times_the_size(load):
    assert step_costs(*load(10)) == step_costs(*load(1))


def test_a_sequence_that_did_not_fit_starts_once_there_is_room():
    sim, rng = Simulation([None], blocks=5, block_size=4), random.Random(0)
    first, second = sim.add([0] * 5, 7), sim.add([1] * 16, 17)
    assert [sim.step(rng) for _ in range(3)] == [{first: 5}, {first: 1}, {second: 16}]


#: Prompts and their final length, in a cache of 64 blocks of 4, with 8 places and 16 tokens a step.
HOGS = {
    "more sequences than places": ([[0] * 3] * 20, 30),
    "more sequences than blocks": ([[i] * 3 for i in range(8)], 200),
    "one long prompt": ([[0] * 250], 256),
    "one sequence that fills the cache": ([[0] * 3], 256),
}


@pytest.mark.parametrize("client", ["same", "other"])
@pytest.mark.parametrize("seqs", [1, 8])
@pytest.mark.parametrize("hog", HOGS)
def test_a_brief_call_is_answered_at_once_whenever_it_comes(hog, seqs, client):
    sim, rng = Simulation([None], blocks=64, block_size=4, chunk=16, seqs=seqs), random.Random(0)
    prompts, length = HOGS[hog]
    sim.call(prompts[: 3 * seqs], length, "same")
    for newcomer in range(36):
        for _ in range(7):
            if sim.lengths:
                sim.step(rng)
        brief = sim.add([100 + newcomer] * 8, 9, client, brief=True)
        for _ in range(2):
            if brief in sim.lengths:
                sim.step(rng)
        assert brief not in sim.lengths


def test_clients_share_the_places_alike_and_so_do_a_clients_calls():
    sim, rng = Simulation([None], blocks=400, block_size=4, seqs=8), random.Random(0)
    first = sim.call([[0]] * 20, 30, "a")
    assert set(sim.step(rng)) == set(first[:8])
    second = sim.call([[1]] * 20, 30, "a")
    assert set(sim.step(rng)) == {*first[:4], *second[:4]}
    singles = [sim.add([2], 30, "b") for _ in range(20)]
    assert set(sim.step(rng)) == {*first[:2], *second[:2], *singles[:4]}


def test_long_prompts_take_turns_and_decoding_goes_on():
    sim, rng = Simulation([None], blocks=400, block_size=4, chunk=9), random.Random(0)
    decoding = sim.add([0], 30)
    sim.step(rng)
    one, other = sim.add([1] * 100, 101), sim.add([2] * 100, 101)
    assert [sim.step(rng) for _ in range(4)] == [{decoding: 1, s: 8} for s in (one, other) * 2]


def test_small_calls_cannot_keep_a_large_one_waiting():
    sim, rng = Simulation([None], blocks=16, block_size=4, chunk=64), random.Random(0)
    sim.add([0] * 20, 30, "small")
    large = sim.add([1] * 60, 64, "large")
    for step in range(16):
        sim.add([2 + step], 8, "small")
        sim.step(rng)
    assert large not in sim.lengths


def test_only_the_same_scope_shares_a_prefix():
    pages = Cache(20, 4, [Pages()], True)

    def cached(scope):
        seq = Sequence(range(9), scope)
        pages.match_prefix(seq)
        found = seq.computed
        pages.reserve(seq, 9 - found)
        pages.commit(seq, 9 - found)
        return found

    assert [cached(scope) for scope in (b"a", b"b", b"", b"a")] == [0, 0, 0, 8]
