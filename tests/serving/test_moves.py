"""Several models on one GPU, as pure logic: whatever the order of their arrivals, the layers end up on it."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from serrate.engine.placement import Memory, Placement
from serrate.serving import moves
from serrate.serving.moves import Moves, claims_on
from tests.engine.test_placement import GB, report

TOTAL = 80 * GB


class Worker:
    def __init__(self):
        self.placed, self.wanted, self.moved = {}, [], 0
        self.moves = Moves(lambda: self.placed, lambda: None)

    @property
    def memory(self):
        free = TOTAL - sum(own.held_bytes for own in self.placed.values())
        assert free > 0
        return Memory(free, TOTAL)

    def want(self, name, version, layers, tables):
        wish = Placement.of(report(int(layers * GB), **{f"t{n}": (tables / 20, 1) for n in range(20)}), None)
        self.wanted.append(SimpleNamespace(name=name, model_key=name + version, unfused_bytes=layers * GB, wish=wish))
        return self.wanted[-1]

    def claims(self, revision):
        return claims_on(revision, self.wanted, self.placed, bool(self.placed))

    def load(self, revision):
        self.placed[revision.model_key] = revision.wish.first(self.memory, self.claims(revision))

    def drop(self, revision):
        self.wanted.remove(revision)
        del self.placed[revision.model_key]

    def settle(self):
        async def run():
            self.moves.offer_room()
            while key := self.moves.take(self.placed):
                revision = next(each for each in self.wanted if each.model_key == key)
                if better := self.placed[key].improved(self.memory, self.claims(revision)):
                    assert better.held_bytes < self.memory.free
                    self.placed[key], self.moved = better, self.moved + 1
                    assert self.moved < 60, "they never stay"
                    self.moves.offer_room()

        asyncio.run(run())
        return {key for key, own in self.placed.items() if own.is_waiting}


def test_at_a_restart_tables_leave_room_for_the_layers_of_a_model_that_loads_later():
    worker = Worker()
    for revision in (worker.want("ads", "1", 0.1, 200), worker.want("rank", "1", 45, 0)):
        worker.load(revision)
    assert (worker.settle(), worker.moved) == (set(), 0)
    assert worker.placed["ads1"].table_bytes >= 20 * GB


def test_tables_give_way_to_a_new_model_and_do_not_take_the_room_that_its_swap_frees():
    worker = Worker()
    worker.load(worker.want("ads", "1", 0.1, 60))
    worker.load(old := worker.want("rank", "1", 45, 0))
    assert worker.placed["rank1"].is_waiting
    assert worker.settle() == set()
    worker.load(worker.want("rank", "2", 45, 0))
    before = worker.placed["ads1"]
    assert worker.settle() == {"rank2"}
    worker.drop(old)
    assert (worker.settle(), worker.placed["ads1"]) == (set(), before)
    assert before.table_bytes >= 20 * GB


def test_tables_do_not_give_way_to_layers_that_would_still_not_fit():
    worker = Worker()
    worker.load(worker.want("first", "1", 45, 20))
    worker.load(worker.want("second", "1", 45, 0))
    assert (worker.settle(), worker.moved, worker.placed["first1"].on_host) == ({"second1"}, 0, frozenset())
    assert worker.want("huge", "1", 90, 0).wish.first(worker.memory, worker.claims(worker.wanted[-1])) is None


@pytest.mark.parametrize("seed", range(50))
def test_any_run_of_swaps_settles(seed):
    rng, worker, serving = random.Random(seed), Worker(), {}
    for version in range(8):
        name = rng.choice("abc")
        worker.load(new := worker.want(name, str(version), rng.choice([0.1, 0.1, 5, 20]), rng.choice([1, 30, 200])))
        if name in serving:
            worker.drop(serving[name])
        serving[name] = new
        waiting = worker.settle()
    assert all(worker.placed[key].weight_bytes > worker.memory.room_for_weights for key in waiting)


def test_room_is_offered_again_after_each_pause_and_then_no_more(monkeypatch):
    async def run():
        own = Moves(lambda: placed, lambda: taken.append(own.take(placed)))
        own.offer_room()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    monkeypatch.setattr(moves, "RETRY_PAUSES", (0, 0))
    placed, taken = {"m": Placement.of(report(a=(100, 1)), None)}, []
    asyncio.run(run())
    assert taken == ["m"] * 3
