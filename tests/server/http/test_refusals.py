"""A refused request's memory is freed at once. A worker collects cycles too seldom to rely on that."""

import asyncio
import gc
import json
import socket
import sys
import threading
from contextlib import asynccontextmanager
from time import perf_counter
from types import FrameType

import pytest

from serrate.core.settings import Settings
from serrate.errors import IdOutOfRange
from serrate.server.http.asgi import PredictRoutes
from serrate.server.processes.link import EngineEnd, FrontEnd
from serrate.serving.call import INLINE_BODY_BYTES, Gateway
from serrate.serving.catalogue import Catalogue
from serrate.serving.model import Model, ModelInfo
from serrate.wire.request import Request
from tests.serving.batching.toy import REPORT, ToyEngine, outcome_of, toy_rows, toy_signature

GOOD, BAD_ID = ({"instances": [{"x": 1, "items": [item]}]} for item in (1, 100))
BAD_TENSOR = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}
PATIENT = {b"x-timeout-ms": b"600000"}
MAX_BODY_BYTES = 4 * INLINE_BODY_BYTES


@pytest.fixture(autouse=True)
def _no_collector():
    gc.collect()
    gc.freeze()  # so that each later collection is quick
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["whole", "split"])
def layout(request):
    return request.param


def assert_no_frame_is_in_a_cycle():
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    names = [each.f_code.co_qualname for each in gc.garbage if isinstance(each, FrameType)]
    gc.garbage.clear()
    assert names == []


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


@asynccontextmanager
async def serving_toy(layout, before=lambda rows: None, in_flight=1, inline_ms=0):
    """The routes, and the model that holds the engine. Both ends of a split layout's link are in this process."""
    settings = Settings(inline_ms=inline_ms, max_queue=1, max_body_bytes=MAX_BODY_BYTES, target_ms=1e8)
    signature, front, back = toy_signature(), Catalogue(), Catalogue()
    engine = ToyEngine(signature, before, in_flight)
    if in_flight > 1:
        engine.prepare = before
    model = Model.around(ModelInfo("toy", "1", signature, REPORT), engine, settings)
    back.update({model: 1.0}, [])
    if layout == "split":
        link, (near, far) = FrontEnd(front, settings), socket.socketpair()
        await link.open(near)
        await EngineEnd(back).open(far)
        await until(lambda: len(front))
    try:
        yield PredictRoutes(Gateway(front or back, settings), None), model
        assert_no_frame_is_in_a_cycle()
    finally:
        if layout == "split":
            link.channel.close()
            await until(lambda: not back.watchers)
        model.close()


async def status_of(routes, document, headers=None, size=1000, path="/predict"):
    """Posts a document, padded to `size` bytes, and waits until nothing refers to the body any more."""
    body, sent = (document if isinstance(document, bytes) else json.dumps(document).encode()).ljust(size), []

    async def receive():
        return {"type": "http.request", "body": body}

    async def send(message):
        sent.append(message)

    def is_freed():
        assert_no_frame_is_in_a_cycle()
        return sys.getrefcount(body) == references

    references = sys.getrefcount(body)
    await routes({"type": "http", "method": "POST", "path": path, "headers": headers or {}}, receive, send)
    await until(is_freed)  # a thread may still be returning
    return sent[0]["status"]


@pytest.mark.parametrize("headers", [{}, PATIENT], ids=["no timeout", "timeout"])
@pytest.mark.parametrize(
    ("status", "document", "options"),
    [
        (400, b"{", {}),
        (400, b"{", {"size": 2 * INLINE_BODY_BYTES}),
        (413, GOOD, {"size": MAX_BODY_BYTES + 1}),
        (422, BAD_ID, {}),
        (422, BAD_ID, {"size": 2 * INLINE_BODY_BYTES}),
        (422, BAD_TENSOR, {"path": "/v2/models/toy/infer"}),
    ],
)
def test_a_body_that_is_refused_is_freed(status, document, options, headers):
    async def scenario():
        async with serving_toy("whole") as (routes, _):
            assert await status_of(routes, document, headers, **options) == status

    asyncio.run(scenario())


@pytest.mark.parametrize("options", [{"inline_ms": 1e9}, {}, {"in_flight": 3}], ids=["inline", "thread", "ahead"])
@pytest.mark.parametrize(("status", "kind"), [(413, MemoryError), (422, IdOutOfRange), (500, RuntimeError)])
def test_a_request_that_fails_in_the_engine_is_freed(layout, status, kind, options):
    def fail(rows):
        try:
            raise ValueError
        except ValueError as error:
            cause = error  # a cycle that only the cause is part of
            raise kind("told to fail") from cause

    async def scenario():
        async with serving_toy(layout, fail, **options) as (routes, _):
            assert await status_of(routes, GOOD) == status

    asyncio.run(scenario())


@pytest.mark.parametrize(("status", "others", "headers"), [(429, 2, {}), (504, 1, {b"x-timeout-ms": b"20"})])
def test_a_request_that_a_busy_engine_never_runs_is_freed(layout, status, others, headers):
    holding, release = threading.Event(), threading.Event()

    async def scenario():
        async with serving_toy(layout, lambda rows: holding.set() or release.wait(60)) as (routes, model):
            ahead = []
            for queued in range(others):  # the first holds the engine, and the second fills the queue
                ahead.append(asyncio.create_task(outcome_of(model, Request(toy_rows(model.signature, 1)))))
                await until(lambda queued=queued: holding.is_set() and model.scheduler.depth == queued)
            try:
                assert await status_of(routes, GOOD, headers) == status
            finally:
                release.set()
                await asyncio.gather(*ahead)

    asyncio.run(scenario())


def test_a_request_whose_time_runs_out_in_the_queue_is_freed(layout, monkeypatch):
    monkeypatch.setattr("serrate.serving.batching.scheduler.perf_counter", lambda: perf_counter() + 3600)

    async def scenario():
        async with serving_toy(layout) as (routes, _):
            assert await status_of(routes, GOOD, PATIENT) == 504

    asyncio.run(scenario())
