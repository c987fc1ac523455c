import asyncio
import math
import threading
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from serrate.core.settings import Settings
from serrate.core.signature import IdCount
from serrate.errors import DeadlineExceeded, DeviceLost, InvalidRequest, ModelError, NotReady
from serrate.serving.batching.cost import Costs
from serrate.serving.batching.scheduler import INLINE_CELLS, Scheduler
from tests.serving.batching.toy import ToyEngine, as_lists, random_rows, toy_rows, toy_scores, toy_signature

SIGNATURES = {
    "any batch": toy_signature(),
    "one row": toy_signature(max_rows=1),
    "a fixed batch": toy_signature(min_rows=4, max_rows=4),
    "2 to 6 rows": toy_signature(min_rows=2, max_rows=6),
    "at least two ids": toy_signature(min_rows=2, id_counts=(IdCount("kjt", (0, 1), min=2),)),
    "at most nine ids": toy_signature(id_counts=(IdCount("kjt", (0, 1), max=9),)),
    "all fixed": toy_signature(min_rows=5, max_rows=5, id_counts=(IdCount("a", (0,), 7, 7), IdCount("b", (1,), 8, 8))),
    "no empty lists": toy_signature(1, min_rows=5, id_counts=(IdCount("items", (1,), 2, 9),)),
}
TOY = SIGNATURES["any batch"]
ON_LOOP, ON_THREAD = 1e9, 0


async def score(scheduler, rows, deadline=math.inf):
    ended = asyncio.get_running_loop().create_future()
    scheduler.submit(rows, deadline, ended.set_result)
    return await ended


def volleys(engine, *groups, **settings):
    """Each group of requests arrives at once, after the last is answered. Gives all their scores or errors."""

    async def send():
        answers = []
        for group in groups:
            answers += await asyncio.gather(*(score(scheduler, rows) for rows in group), return_exceptions=True)
        return [answer if isinstance(answer, Exception) else as_lists(answer.scores) for answer in answers]

    with closing(Scheduler(engine.signature, engine, Settings(**settings), lambda *_: None)) as scheduler:
        return asyncio.run(send())


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", SIGNATURES)
def test_any_mix_of_requests_gets_the_scores_that_each_gets_alone(name, seed):
    rng, signature = np.random.default_rng(seed), SIGNATURES[name]
    groups = [[random_rows(signature, rng) for _ in range(count)] for count in (1, 12, 1, 20)]
    budgets = {"batch_rows": int(rng.choice([3, 16, 512])), "batch_ids": int(rng.choice([5, 40, 10_000]))}
    batches = []
    engine = ToyEngine(signature, batches.append, in_flight=3 if seed > 2 else 1)
    found = volleys(engine, *groups, inline_ms=ON_LOOP if seed % 2 else ON_THREAD, **budgets)
    assert found == [toy_scores(rows) for group in groups for rows in group]
    assert len(batches) == len(engine.batches), "a batch had a shape that the model refuses, and was run again"


def test_padding_spreads_missing_ids_over_lists_of_limited_length():
    signature = toy_signature(min_rows=4, max_rows=4, id_counts=(IdCount("kjt", (0, 1), 11, 11),))
    signature = replace(signature, sparse=tuple(replace(feature, max_length=2) for feature in signature.sparse))
    fits, leaves_no_room = toy_rows(signature, 1, items=1), toy_rows(signature, 3)
    scores, refusal = volleys(ToyEngine(signature), [fits], [leaves_no_room])
    assert scores == toy_scores(fits)
    assert type(refusal) is InvalidRequest


def test_requests_that_arrive_together_share_a_batch():
    engine = ToyEngine(TOY)
    volleys(engine, [toy_rows(TOY, 2)] * 5, [toy_rows(TOY, 0)], [toy_rows(TOY, 1)])
    assert engine.batches == [10, 1]


def test_a_request_too_big_to_cut_on_the_loop_is_scored_in_order():
    rows = toy_rows(TOY, INLINE_CELLS // 2 + 1)
    rows.dense[0][:] = np.arange(len(rows))
    assert volleys(ToyEngine(TOY), [rows])[0]["score"] == list(range(len(rows)))


@pytest.mark.parametrize("inline_ms", [ON_LOOP, ON_THREAD])
@pytest.mark.parametrize(("raised", "told"), [(RuntimeError("boom"), ModelError), (InvalidRequest("boom"),) * 2])
def test_only_the_culprit_of_a_failed_batch_gets_the_error(raised, told, inline_ms):
    def fail_on_13(rows):
        if 13 in rows.dense[0]:
            raise raised

    harmless = [toy_rows(TOY, count, x=count) for count in (1, 2, 11)]
    harmless[2].dense[0][:] = np.arange(11)
    culprit = toy_rows(TOY, 1, x=13)
    sent = [harmless[2], harmless[0], culprit, harmless[1]]
    found = volleys(ToyEngine(TOY, fail_on_13), [toy_rows(TOY, 7)], sent, batch_rows=8, inline_ms=inline_ms)[1:]
    error = found.pop(2)
    assert error is told or type(error) is told
    assert "boom" in str(error)
    assert found == [toy_scores(rows) for rows in sent if rows is not culprit]


@pytest.mark.parametrize(("in_flight", "launched"), [(1, [1, 2, 3, 4, 5]), (3, [3, 4, 5, 5, 5])])
def test_full_batches_are_launched_ahead_as_far_as_the_engine_allows(in_flight, launched):
    found = []

    def note_how_far_ahead(rows):
        for _ in range(6000):
            time.sleep(0.01)
            if len(engine.batches) >= launched[len(found)]:
                break
        found.append(len(engine.batches))

    engine = ToyEngine(TOY, note_how_far_ahead, in_flight)
    volleys(engine, [toy_rows(TOY, 4)] * 5, batch_rows=4, inline_ms=ON_THREAD)
    assert found == launched


def test_a_gpu_is_launched_from_one_thread_and_awaited_on_another_however_quick_it_is():
    waiting, launching = set(), set()
    engine = ToyEngine(TOY, lambda rows: waiting.add(threading.current_thread()), in_flight=3)
    prepare = engine.prepare
    engine.prepare = lambda rows: launching.add(threading.current_thread()) or prepare(rows)
    volleys(engine, *[[toy_rows(TOY, 1)]] * 4, inline_ms=ON_LOOP)
    assert len(waiting) == len(launching) == 1
    assert len(waiting | launching | {threading.current_thread()}) == 3


def test_batches_that_were_launched_still_run_after_one_before_them_hung():
    release, ran = threading.Event(), threading.Semaphore(0)
    engine = ToyEngine(TOY, lambda rows: release.wait(60) and ran.release(), in_flight=3)
    found = volleys(engine, [toy_rows(TOY, 4)] * 3, batch_rows=4, hang_seconds=0.5)
    release.set()
    assert [type(error) for error in found] == [NotReady] * 3
    assert all(ran.acquire(timeout=10) for _ in range(3))


def test_a_gpu_batch_costs_its_device_time_and_reports_its_bucket_padding():
    costs, heard, engine = Costs(), [], ToyEngine(TOY, in_flight=3, buckets=(4, 8))
    run = engine.run
    engine.run = lambda staged: setattr(staged, "device_seconds", 100.0) or run(staged)

    async def send():
        return await asyncio.gather(*(score(scheduler, toy_rows(TOY, 7)) for _ in range(3)))

    with closing(
        Scheduler(TOY, engine, Settings(batch_rows=8), lambda *batch: heard.append(batch), costs)
    ) as scheduler:
        assert [answer.run for answer in asyncio.run(send())] == [100.0] * 3
    assert heard == [(1, 7, 0, 1, 100.0, 100.0)] * 3
    assert (costs.buckets, costs.expect(5, 0), costs.predict(4, 0)) == ((4, 8), 100.0, math.inf)


@pytest.mark.parametrize("fault", [MemoryError, RuntimeError])
def test_a_piece_that_runs_again_after_a_later_one_keeps_its_place_in_the_scores(fault):
    def fail_once_in_company(rows):
        if 50 in rows.dense[0] and rows.requests and not failed:
            failed.append(True)
            raise fault

    failed, long = [], toy_rows(TOY, 200)
    long.dense[0][:] = np.arange(200)
    long.lengths[long.index[60, 1]], long.values, long.weights = 9, np.zeros(9, np.int64), np.ones(9, np.float32)
    engine = ToyEngine(TOY, fail_once_in_company, in_flight=3)
    found = volleys(engine, [toy_rows(TOY, 1), long], batch_rows=64, batch_ids=8, inline_ms=ON_THREAD)
    assert failed
    assert found[1] == toy_scores(long)


def test_a_lost_device_fails_everybody_and_is_not_tried_again():
    def lose(rows):
        raise DeviceLost("it fell off the bus")

    engine = ToyEngine(TOY, lose)
    found = volleys(engine, [toy_rows(TOY, 1)] * 5, [toy_rows(TOY, 1)], batch_rows=2)
    assert [type(error) for error in found] == [NotReady] * 6
    assert engine.batches == [2]


@pytest.mark.parametrize(("inline_ms", "on_loop"), [(ON_LOOP, [False, True, False]), (ON_THREAD, [False] * 3)])
def test_a_batch_runs_on_the_loop_only_once_its_size_is_known_to_be_quick(inline_ms, on_loop):
    threads = []
    engine = ToyEngine(TOY, lambda rows: threads.append(threading.current_thread()))
    volleys(engine, [toy_rows(TOY, 1)], [toy_rows(TOY, 1)], [toy_rows(TOY, 100)], inline_ms=inline_ms)
    assert [thread is threading.current_thread() for thread in threads] == on_loop


def test_a_crowd_runs_on_the_loop_where_the_line_says_that_it_is_fast():
    costs, threads = Costs(), []
    for count in (1, 100, 10_000):
        costs.record(count, 0, count / 1000)
    costs.record = lambda *_: None  # a row goes on taking a millisecond
    engine = ToyEngine(TOY, lambda rows: threads.append(threading.current_thread()))

    async def send():
        for count in (6, 12):
            await asyncio.gather(*(score(scheduler, toy_rows(TOY, 1)) for _ in range(count)))

    with closing(Scheduler(TOY, engine, Settings(inline_ms=7, target_ms=1e5), lambda *_: None, costs)) as scheduler:
        asyncio.run(send())
    assert [thread is threading.current_thread() for thread in threads] == [True, False]


@pytest.mark.parametrize("count", [0, 1, INLINE_CELLS])
def test_a_cancelled_request_neither_runs_nor_hears_anything(count):
    engine, heard = ToyEngine(TOY), []

    async def send():
        scheduler.submit(toy_rows(TOY, count), math.inf, heard.append).cancel()
        await asyncio.get_running_loop().shutdown_default_executor()  # where a large one is cut up
        await score(scheduler, toy_rows(TOY, 2))

    with closing(Scheduler(TOY, engine, Settings(), lambda *_: None)) as scheduler:
        asyncio.run(send())
    assert (engine.batches, heard) == ([2], [])


def test_a_request_past_its_deadline_never_runs():
    engine = ToyEngine(TOY)
    with closing(Scheduler(TOY, engine, Settings(), lambda *_: None)) as scheduler:
        assert type(asyncio.run(score(scheduler, toy_rows(TOY, 1), deadline=0))) is DeadlineExceeded
    assert engine.batches == []


@pytest.mark.parametrize(("inline_ms", "in_flight"), [(ON_LOOP, 1), (ON_THREAD, 1), (ON_THREAD, 3)])
def test_a_change_falls_between_requests_however_many_are_split(inline_ms, in_flight):
    changes, seen = [], {}

    def note(rows):
        for request in rows.dense[0].tolist():
            seen.setdefault(request, set()).add(len(changes))

    async def call(first):
        for request in range(first, 60, 3):
            await score(scheduler, toy_rows(TOY, 1 + request % 7 * 3, x=request))
            if request % 5 == 0:
                scheduler.between_requests(lambda: changes.append(True))

    async def send():
        await asyncio.gather(*map(call, range(3)))

    settings = Settings(batch_rows=4, inline_ms=inline_ms)
    with closing(Scheduler(TOY, ToyEngine(TOY, note, in_flight), settings, lambda *_: None)) as scheduler:
        asyncio.run(send())
    assert {len(states) for states in seen.values()} == {1}
    assert len(set.union(*seen.values())) > 5
