"""The link between a front, which knows no torch, and its engine process.

The engine offers its models, and the front mirrors them. An offered model stays loaded until the front releases it, so
a request that began on an old version ends on it.
"""

import asyncio
import itertools
import math
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from serrate.batching.runner import Ran
from serrate.batching.scheduler import Scored
from serrate.config import Settings
from serrate.errors import ModelError, NotReady, RequestError, drop_traceback
from serrate.processes.channel import Channel
from serrate.rows import Array, Column, Rows
from serrate.serving.catalogue import Catalogue, Problem
from serrate.serving.model import Model, ModelInfo
from serrate.serving.tasks import Tasks
from serrate.telemetry.metrics import ModelMetrics

LOST = "the engine stopped, and is being restarted"
Packed = tuple[tuple[int, ...], str, bytes] | None


@dataclass(frozen=True)
class Offer:
    models: list[tuple[int, ModelInfo, float]]
    """Each with a key, and its share of the traffic to its name."""
    problems: list[Problem]
    unavailable: str | None


class EngineEnd:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue, self._channel, self._tasks = catalogue, Channel(self._hear, self._close), Tasks()
        self._offered: dict[int, Model] = {}
        self._running: dict[int, asyncio.Task[None]] = {}

    async def open(self, end: socket.socket) -> None:
        self._catalogue.watchers.append(self._offer)
        await self._channel.open(end)
        self._offer()

    def _offer(self) -> None:
        catalogue = self._catalogue
        for model in catalogue:
            if model.key not in self._offered:
                self._offered[model.key] = model
                model.users += 1
        models = [(model.key, model.info, catalogue.share_of(model)) for model in catalogue]
        self._channel.send(Offer(models, catalogue.problems, catalogue.unavailable))

    def _hear(self, message: Any) -> None:
        match message:
            case ("score", number, key, deadline, arrays, shared):
                values, weights, lengths, features, index, *dense = map(_unpack, arrays)
                rows = Rows(values, weights, lengths, features, index, tuple(dense), shared)
                self._running[number] = self._tasks.start(self._score(number, self._offered[key], rows, deadline))
            case ("cancel", number) if number in self._running:
                self._running.pop(number).cancel()
            case ("release", key):
                self._offered.pop(key).users -= 1

    async def _score(self, number: int, model: Model, rows: Rows, deadline: float) -> None:
        answer: Any
        try:
            scores, *seconds = await model.scheduler.score(rows, deadline)  # `perf_counter` is one clock for the host
            answer = [(name, _pack(values), _pack(lengths)) for name, (values, lengths) in scores.items()], *seconds
        except RequestError as error:
            drop_traceback(error)
            answer = error
        except Exception as error:  # unanswered, the caller would wait for ever
            answer = ModelError(f"the engine failed on this request: {type(error).__name__}")
        del self._running[number]
        self._channel.send((number, answer, model.scheduler.wait))

    def _close(self) -> None:
        self._catalogue.watchers.remove(self._offer)
        for task in self._running.values():
            task.cancel()
        while self._offered:
            self._offered.popitem()[1].users -= 1


class FrontEnd:
    def __init__(self, catalogue: Catalogue, settings: Settings) -> None:
        self._catalogue, self._settings = catalogue, settings
        self.channel = Channel(self._hear, self._close)
        self.numbers = itertools.count()
        self.waiting: dict[int, asyncio.Future[tuple[Any, float]]] = {}
        self.fault: str | None = None
        self._models: dict[int, Model] = {}

    async def open(self, end: socket.socket) -> None:
        await self.channel.open(end)

    def _hear(self, message: Any) -> None:
        if isinstance(message, Offer):
            self._mirror(message)
        elif (answer := self.waiting.get(message[0])) and not answer.done():
            answer.set_result(message[1:])

    def _mirror(self, offer: Offer) -> None:
        known = self._models
        self._models = {
            key: known.get(key) or Model(info, partial(_Remote, self, key), self._settings)
            for key, info, _ in offer.models
        }
        for key, info, _ in offer.models:
            self._models[key].info = info
        shares = {self._models[key]: share for key, _, share in offer.models}
        self._catalogue.update(shares, offer.problems, offer.unavailable)

    def _close(self) -> None:
        self.fault = LOST
        for answer in self.waiting.values():
            if not answer.done():
                answer.set_result((NotReady(LOST), 0.0))
        if not set(self._catalogue).isdisjoint(self._models.values()):  # a newer link may have taken over
            self._catalogue.update({}, [], LOST)


class _Remote:
    """A scheduler in the engine's process, as a front sees it."""

    def __init__(self, link: FrontEnd, key: int, _: ModelMetrics) -> None:
        self._link, self._key = link, key
        self._outstanding, self._wait = 0, 0.0

    depth = 0  # the engine's process counts it
    free = False  # every request waits for that process

    @property
    def fault(self) -> str | None:
        return self._link.fault

    @property
    def wait(self) -> float:
        """As of the last answer. With nothing outstanding no news would ever come, so the next request finds out."""
        return self._wait if self._outstanding else 0.0

    def score_now(self, requests: Sequence[Rows]) -> Ran | None:
        return None

    async def score(self, rows: Rows, deadline: float = math.inf) -> Scored:
        link, start = self._link, perf_counter()
        if link.fault:
            raise NotReady(link.fault)
        number = next(link.numbers)
        arrays = list(map(_pack, (rows.values, rows.weights, rows.lengths, rows.features, rows.index, *rows.dense)))
        link.channel.send(("score", number, self._key, deadline, arrays, rows.shared))
        link.waiting[number] = asyncio.get_running_loop().create_future()
        self._outstanding += 1
        try:
            answer, self._wait = await link.waiting[number]
        except asyncio.CancelledError:
            link.channel.send(("cancel", number))
            raise
        finally:
            self._outstanding -= 1
            del link.waiting[number]
        if isinstance(answer, RequestError):
            raise answer
        columns, _, collate, run = answer
        scores = {name: Column(_unpack(values), _unpack(lengths)) for name, values, lengths in columns}
        return Scored.since(start, scores, collate, run)

    def close(self) -> None:
        self._link.channel.send(("release", self._key))


def _pack(array: Array | None) -> Packed:
    """Several times quicker than pickling the array."""
    return None if array is None else (array.shape, array.dtype.char, array.tobytes())


def _unpack(packed: Packed) -> Any:
    return packed and np.ndarray(*packed)
