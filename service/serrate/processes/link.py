"""The link between a front, which knows no torch, and its engine process.

The engine offers its models, and the front mirrors them. An offered model stays loaded until the front releases it, so
a request that began on an old version ends on it.
"""

import itertools
import socket
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from serrate.batching.cost import CostModel
from serrate.batching.scheduler import Done, Scored, Ticket
from serrate.config import Settings
from serrate.dense import DenseBlocks, layout_named
from serrate.errors import ModelError, NotReady, RequestError, drop_traceback
from serrate.processes.channel import Channel
from serrate.rows import Array, Column, Rows
from serrate.serving.catalogue import Catalogue, Problem
from serrate.serving.model import Model, ModelInfo
from serrate.signature import Signature
from serrate.telemetry.metrics import ModelMetrics

LOST = "the engine stopped, and is being restarted"
MAX_HOLD_UP_SECONDS = 0.05
Packed = tuple[tuple[int, ...], str, bytes] | None


@dataclass(frozen=True)
class Offer:
    models: list[tuple[int, ModelInfo, float]]
    """Each with a key, and its share of the traffic to its name."""
    problems: list[Problem]
    unavailable: str | None


class EngineEnd:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue, self._channel = catalogue, Channel(self._hear, self._close)
        self._offered: dict[int, Model] = {}
        self._running: dict[int, Ticket] = {}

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
            case ("score", number, key, deadline, arrays, layout, shared):
                values, weights, lengths, features, index, *dense = map(_unpack, arrays)
                rows = Rows(values, weights, lengths, features, index, DenseBlocks(dense, layout_named(layout)), shared)
                self._submit(number, self._offered[key], rows, deadline)
            case ("cancel", number) if number in self._running:
                self._running.pop(number).cancel()
            case ("release", key):
                self._offered.pop(key).users -= 1

    def _submit(self, number: int, model: Model, rows: Rows, deadline: float) -> None:
        """`perf_counter`, and so the deadline, is one clock for the host."""
        try:
            self._running[number] = model.submit(rows, deadline, partial(self._answer, number, model))
        except RequestError as error:
            drop_traceback(error)
            self._answer(number, model, error)
        except Exception as error:  # unanswered, the caller would wait for ever
            self._answer(number, model, ModelError(f"the engine failed on this request: {type(error).__name__}"))

    def _answer(self, number: int, model: Model, outcome: Scored | RequestError) -> None:
        self._running.pop(number, None)
        answer: Any = outcome
        if isinstance(outcome, Scored):
            columns = [(name, _pack(values), _pack(lengths)) for name, (values, lengths) in outcome.scores.items()]
            answer = columns, outcome.collate, outcome.run
        self._channel.send((number, answer, model.wait, *model.scheduler.cost))

    def _close(self) -> None:
        self._catalogue.watchers.remove(self._offer)
        while self._running:
            self._running.popitem()[1].cancel()
        while self._offered:
            self._offered.popitem()[1].users -= 1


class FrontEnd:
    def __init__(self, catalogue: Catalogue, settings: Settings) -> None:
        self._catalogue, self._settings = catalogue, settings
        self.channel = Channel(self._hear, self._close)
        self.numbers = itertools.count()
        self.waiting: dict[int, _Sent] = {}
        self.fault: str | None = None
        self._models: dict[int, Model] = {}

    async def open(self, end: socket.socket) -> None:
        await self.channel.open(end)

    def _hear(self, message: Any) -> None:
        if isinstance(message, Offer):
            self._mirror(message)
        elif sent := self.waiting.get(message[0]):
            sent.remote.hear(sent, *message[1:])

    def _mirror(self, offer: Offer) -> None:
        known = self._models
        self._models = {
            key: known.get(key) or Model(info, partial(_Remote, self, key, info.signature), self._settings)
            for key, info, _ in offer.models
        }
        for key, info, _ in offer.models:
            self._models[key].info = info
        shares = {self._models[key]: share for key, _, share in offer.models}
        self._catalogue.update(shares, offer.problems, offer.unavailable)

    def _close(self) -> None:
        self.fault = LOST
        while self.waiting:
            sent = next(iter(self.waiting.values()))
            sent.remote.hear(sent, NotReady(LOST), 0.0)
        if not set(self._catalogue).isdisjoint(self._models.values()):  # a newer link may have taken over
            self._catalogue.update({}, [], LOST)


class _Sent(NamedTuple):
    remote: "_Remote"
    number: int
    start: float
    seconds: float  # what it was expected to add to the wait
    done: Done

    def cancel(self) -> None:
        self.remote.withdraw(self)


class _Remote:
    """A scheduler in the engine's process, as a front sees it. Each answer brings news of its wait and its costs."""

    depth = 0  # the engine's process counts it

    def __init__(self, link: FrontEnd, key: int, signature: Signature, _: ModelMetrics) -> None:
        self._link, self._key, self._signature = link, key, signature
        self._outstanding, self._own_wait, self._engines_wait = 0, 0.0, 0.0
        self.cost = CostModel()

    @property
    def fault(self) -> str | None:
        return self._link.fault

    @property
    def wait(self) -> float:
        """With nothing outstanding no news would ever come, so the next request finds out."""
        return max(self._own_wait, self._engines_wait) if self._outstanding else 0.0

    def submit(self, rows: Rows, deadline: float, done: Done) -> Ticket:
        link = self._link
        if link.fault:
            raise NotReady(link.fault)
        # Others pass a request that is split, so it holds them up for a moment at most.
        seconds = min(self.cost.seconds(len(rows), rows.lookups(self._signature)), MAX_HOLD_UP_SECONDS)
        sent = _Sent(self, next(link.numbers), perf_counter(), seconds, done)
        arrays = list(
            map(_pack, (rows.values, rows.weights, rows.lengths, rows.features, rows.index, *rows.dense.blocks))
        )
        link.channel.send(("score", sent.number, self._key, deadline, arrays, rows.dense.layout.key, rows.shared))
        link.waiting[sent.number] = sent
        self._outstanding += 1
        self._own_wait += seconds
        return sent

    def hear(self, sent: _Sent, answer: Any, wait: float, *cost: float) -> None:
        self._forget(sent)
        self._engines_wait, self.cost = wait, CostModel(*cost)
        if not isinstance(answer, RequestError):
            columns, collate, run = answer
            scores = {name: Column(_unpack(values), _unpack(lengths)) for name, values, lengths in columns}
            answer = Scored(scores, max(0.0, perf_counter() - sent.start - collate - run), collate, run)
        sent.done(answer)

    def withdraw(self, sent: _Sent) -> None:
        if sent.number in self._link.waiting:
            self._forget(sent)
            self._link.channel.send(("cancel", sent.number))

    def close(self) -> None:
        self._link.channel.send(("release", self._key))

    def _forget(self, sent: _Sent) -> None:
        del self._link.waiting[sent.number]
        self._outstanding -= 1
        self._own_wait = self._own_wait - sent.seconds if self._outstanding else 0.0


def _pack(array: Array | None) -> Packed:
    """Several times quicker than pickling the array."""
    return None if array is None else (array.shape, array.dtype.char, array.tobytes())


def _unpack(packed: Packed) -> Any:
    return packed and np.ndarray(*packed)
