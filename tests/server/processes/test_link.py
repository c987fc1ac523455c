"""Both ends of a link in one process, over a real socket pair, in front of the toy engine."""

import asyncio
import math
import socket
import threading
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest

from serrate.core.rows import FlaggedRows, with_lengths
from serrate.core.settings import Settings
from serrate.core.signature import DenseFeature, IdCount, Width
from serrate.errors import DeadlineExceeded, IdOutOfRange, InvalidRequest, ModelError, NotReady, Overloaded
from serrate.server.processes.link import EngineEnd, FrontEnd
from serrate.serving.catalogue import Catalogue
from serrate.serving.model import Model, ModelInfo
from tests.serving.batching.test_scheduler import SIGNATURES, TOY
from tests.serving.batching.toy import REPORT, ToyEngine, as_lists, random_rows, toy_rows, toy_scores, toy_signature


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


class Linked:
    def __init__(self, link, front, back):
        self.link, self.front, self.scheduler, self.messages = link, front, back.scheduler, []
        submit = self.scheduler.submit_joined
        self.scheduler.submit_joined = lambda rows, *rest: self.messages.append(rows) or submit(rows, *rest)

    def submit(self, rows, deadline=math.inf):
        """Gives the ticket, and the future of its scores or its error."""
        ended = asyncio.get_running_loop().create_future()
        ticket = self.front.scheduler.submit(
            rows, deadline, lambda got: ended.set_result(got if isinstance(got, Exception) else as_lists(got.scores))
        )
        return ticket, ended

    async def score(self, requests, deadlines=None):
        sent = map(self.submit, requests, deadlines or [math.inf] * len(requests))
        return await asyncio.wait_for(asyncio.gather(*[ended for _, ended in sent]), 60)


@asynccontextmanager
async def linked(engine, **options):
    settings, fronts, backs = Settings(**{"inline_ms": 0, "target_ms": 1e8} | options), Catalogue(), Catalogue()
    model = Model.around(ModelInfo("toy", "1", engine.signature, REPORT), engine, settings)
    backs.update({model: 1.0}, [])
    link, engine_end, (near, far) = FrontEnd(fronts, settings), EngineEnd(backs), socket.socketpair()
    await link.open(near)
    await engine_end.open(far)
    await until(lambda: len(fronts))
    try:
        yield Linked(link, *fronts, model)
        assert not link.waiting
        assert not engine_end._running, "requests that have ended are still held"
        assert model.scheduler.depth == 0
    finally:
        link.channel.close()
        await until(lambda: not backs.watchers)
        model.close()


def together(engine, requests, deadlines=None, **options):
    """They arrive in one turn of the loop. Gives their scores or errors, and the messages that carried them."""

    async def scenario():
        async with linked(engine, **options) as both:
            return await both.score(requests, deadlines), both.messages

    return asyncio.run(scenario())


def numbered(*counts):
    return [toy_rows(TOY, count, items=1 + at % 3, x=at) for at, count in enumerate(counts)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", SIGNATURES)
def test_any_mix_of_requests_gets_the_scores_that_each_gets_alone(name, seed):
    rng, signature = np.random.default_rng(seed), SIGNATURES[name]
    requests = [random_rows(signature, rng) for _ in range(30)]
    budgets = {"batch_rows": int(rng.choice([3, 16, 512])), "batch_ids": int(rng.choice([5, 40, 10_000]))}
    engine = ToyEngine(signature, in_flight=1 + 2 * (seed % 2), buckets=(2, 4, 8, 12))
    assert together(engine, requests, **budgets)[0] == list(map(toy_scores, requests))


def test_the_requests_of_one_turn_are_one_message_and_one_batch():
    engine, requests = ToyEngine(TOY), numbered(1, 2, 1, 3)
    found, messages = together(engine, requests)
    assert found == list(map(toy_scores, requests))
    assert ([rows.requests for rows in messages], engine.batches) == ([[1, 2, 1, 3]], [7])


def test_requests_that_must_run_alone_are_not_joined():
    engine = ToyEngine(toy_signature(rows_independent=False))
    assert len(together(engine, numbered(1, 2, 3))[1]) == 3
    assert engine.batches == [1, 2, 3]


def test_only_requests_of_one_width_are_joined():
    signature = replace(TOY, dense=(*TOY.dense, DenseFeature("h", (4,), "int64", width=Width("w", 1))))
    widths = [signature.at_widths(lambda _, width=width: width) for width in (3, 5, 3)]
    requests = [with_lengths(own, np.ones((at + 1, 2), np.int64)) for at, own in enumerate(widths)]
    found, messages = together(engine := ToyEngine(signature), requests)
    assert found == list(map(toy_scores, requests))
    assert [len(rows) for rows in messages] == engine.batches == [4, 2]


def test_a_batch_of_several_messages_knows_each_request_and_what_they_all_share():
    batches, requests = [], numbered(2, 3, 4, 5)
    for rows, shared in zip(requests, [{"history"}, {"history", "x"}] * 2, strict=True):
        rows.shared = frozenset(shared)
    assert len(together(ToyEngine(TOY, batches.append), requests)[1]) == 2
    assert [(rows.shared, rows.requests) for rows in batches] == [({"history"}, [2, 4, 3, 5])]


@pytest.mark.parametrize("in_flight", [1, 3])
@pytest.mark.parametrize(("raised", "told"), [(RuntimeError, ModelError), (InvalidRequest, InvalidRequest)])
def test_only_the_culprit_in_a_message_gets_the_error(raised, told, in_flight):
    def fail_on_5(rows):
        if 5 in rows.dense[0]:
            raise raised("boom")

    requests = numbered(*[1, 2] * 5)
    found, _ = together(ToyEngine(TOY, fail_on_5, in_flight), requests)
    assert type(found.pop(5)) is told
    assert found == [toy_scores(rows) for rows in requests[:5] + requests[6:]]


def test_a_message_that_finds_no_memory_runs_in_smaller_batches():
    def fail_above_3(rows):
        if len(rows) > 3:
            raise MemoryError

    requests = numbered(1, 5, 2, 1, 1)
    assert together(ToyEngine(TOY, fail_above_3), requests)[0] == list(map(toy_scores, requests))


def test_a_flagged_row_fails_its_own_request_and_the_others_are_scored_by_the_same_run():
    def flag(staged):
        raise FlaggedRows(run(staged), {4: "an index is out of range"})

    engine, requests = ToyEngine(TOY), numbered(1, 2, 3, 1)
    run, engine.run = engine.run, flag
    found, _ = together(engine, requests)
    error = found.pop(2)
    assert (type(error), str(error)) == (IdOutOfRange, "from row 1, an index is out of range")
    assert (found, engine.batches) == ([toy_scores(requests[at]) for at in (0, 1, 3)], [7])


def test_a_row_that_no_batch_can_hold_is_named_by_its_place_in_its_own_request():
    signature = toy_signature(id_counts=(IdCount("kjt", (1,), max=10),))
    requests = [toy_rows(signature, 2), toy_rows(signature, 1, items=11), toy_rows(signature, 1, x=1)]
    (first, error, last), _ = together(ToyEngine(signature), requests)
    assert str(error).startswith("row 0 has 11 ids")
    assert [first, last] == list(map(toy_scores, requests[::2]))


def test_each_request_in_a_message_has_its_own_deadline():
    engine, requests = ToyEngine(TOY), numbered(1, 2, 4)
    (first, late, last), _ = together(engine, requests, [math.inf, 0, math.inf])
    assert type(late) is DeadlineExceeded
    assert ([first, last], engine.batches) == (list(map(toy_scores, requests[::2])), [5])


def test_the_queue_takes_as_many_of_a_message_as_it_has_room_for():
    found, _ = together(ToyEngine(TOY), requests := numbered(*[1] * 8), max_queue=5)
    assert found[:5] == list(map(toy_scores, requests[:5]))
    assert [type(error) for error in found[5:]] == [Overloaded] * 3


def test_a_cancelled_request_neither_runs_nor_hears_anything_and_the_others_keep_their_place():
    release, seen = threading.Event(), []
    engine = ToyEngine(TOY, lambda rows: seen.append(rows.dense[0].tolist()) or release.wait(60))

    async def scenario():
        async with linked(engine) as both:
            sent, requests = [], numbered(*[1] * 9)
            for message, depth in ((requests[:2], 0), (requests[2:6], 3), (requests[6:8], 5), (requests[8:], 6)):
                sent += map(both.submit, message)
                if depth == 3:
                    sent[2][0].cancel()  # before it is sent
                await until(lambda depth=depth: seen and both.scheduler.depth == depth)
            for at in (0, 4, 6, 7):  # one that runs, one of a message that waits, and all of another
                sent[at][0].cancel()
            await until(lambda: both.scheduler.depth == 3)
            release.set()
            assert [await sent[at][1] for at in (1, 3, 5, 8)] == [toy_scores(requests[at]) for at in (1, 3, 5, 8)]
            assert not any(sent[at][1].done() for at in (0, 2, 4, 6, 7))

    asyncio.run(scenario())
    assert seen == [[0, 1], [3, 5, 8]]


def test_a_lost_engine_fails_the_requests_that_were_sent_and_those_about_to_be():
    release = threading.Event()

    async def scenario():
        async with linked(engine := ToyEngine(TOY, lambda rows: release.wait(60))) as both:
            sent = [both.submit(rows)[1] for rows in numbered(1, 1)]
            await until(lambda: engine.batches)
            both.link.channel.close()
            sent += [both.submit(rows)[1] for rows in numbered(1, 1)]
            assert [type(await ended) for ended in sent] == [NotReady] * 4
            await asyncio.sleep(0.05)
            release.set()

    asyncio.run(scenario())
