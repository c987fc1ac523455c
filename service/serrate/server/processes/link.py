"""The link between a front, which knows no torch, and its engine process.

The engine offers its models, and the front mirrors them. An offered model stays loaded until the front releases it, so
a request that began on an old version ends on it.
"""

import asyncio
import itertools
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from serrate.core.dense import DenseBlocks, layout_named
from serrate.core.processes.channel import Channel, pack, unpack
from serrate.core.rows import Rows, WholeItems
from serrate.core.settings import Settings
from serrate.core.tasks import Tasks
from serrate.errors import NotReady, RequestError
from serrate.repository.plan import Problem, Shadow
from serrate.server.processes.remote import RemoteAudits, RemoteScheduler, Sent
from serrate.serving.audit import Excerpt, Verdict
from serrate.serving.batching.jobs import RequestGroup, Scored
from serrate.serving.batching.scheduler import Scheduler
from serrate.serving.catalogue import Catalogue
from serrate.serving.model import Model, ModelInfo
from serrate.serving.pipelines import PipelineModel

LOST = "the engine stopped, and is being restarted"


@dataclass(frozen=True)
class Offer:
    models: list[tuple[int, ModelInfo, float]]
    """Each with a key, and its share of the traffic to its name."""
    problems: list[Problem]
    unavailable: str | None
    shadows: dict[str, Shadow]


@dataclass(frozen=True)
class AuditResult:
    number: int
    verdict: Verdict


class EngineEnd:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue, self._channel = catalogue, Channel(self._on_message, self._close)
        self._offered: dict[int, Model] = {}
        self._running: dict[int, RequestGroup] = {}
        self._tasks = Tasks()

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
        self._channel.send(Offer(models, catalogue.problems, catalogue.unavailable, catalogue.shadows))

    def _on_message(self, message: Any) -> None:
        match message:
            case ("score", number, key, deadlines, arrays, layout, shared, requests, search, items):
                values, weights, lengths, features, index, *blocks = map(unpack, arrays)
                dense = DenseBlocks(blocks, layout_named(layout))
                rows = Rows(values, weights, lengths, features, index, dense, shared, requests=requests, search=search)
                rows.items = items and WholeItems(items[0], unpack(items[1]))
                self._submit(number, cast(Scheduler, self._offered[key].scheduler), rows, deadlines)
            case ("cancel", number, members) if number in self._running:
                self._running[number].cancel(members)
                self._forget_if_ended(number)
            case ("audit", number, key, excerpt):
                self._tasks.start(self._audit(number, self._offered[key], excerpt))
            case ("release", key):
                self._offered.pop(key).users -= 1

    def _submit(self, number: int, scheduler: Scheduler, rows: Rows, deadlines: list[float]) -> None:
        """`perf_counter`, and so each deadline, is one clock for the host."""
        self._running[number] = scheduler.submit_joined(rows, deadlines, partial(self._answer, number, scheduler))
        self._forget_if_ended(number)

    async def _audit(self, number: int, model: Model, excerpt: Excerpt) -> None:
        assert model.audits
        self._channel.send(AuditResult(number, await model.audits.audit(excerpt)))

    def _answer(
        self, number: int, scheduler: Scheduler, members: Sequence[int], outcome: Scored | RequestError
    ) -> None:
        self._forget_if_ended(number)
        answer: Any = outcome
        if isinstance(outcome, Scored):
            columns = [(name, pack(values), pack(lengths)) for name, (values, lengths) in outcome.scores.items()]
            answer = columns, outcome.collate, outcome.run
        self._channel.send(
            (
                number,
                members,
                answer,
                (scheduler.wait, scheduler.batch_limits, scheduler.search_seconds, *scheduler.cost),
            )
        )

    def _forget_if_ended(self, number: int) -> None:
        if number in self._running and self._running[number].ended:
            del self._running[number]

    def _close(self) -> None:
        self._catalogue.watchers.remove(self._offer)
        while self._running:
            self._running.popitem()[1].cancel()
        while self._offered:
            self._offered.popitem()[1].users -= 1


class FrontEnd:
    def __init__(self, catalogue: Catalogue, settings: Settings) -> None:
        self._catalogue, self._settings = catalogue, settings
        self.channel = Channel(self._on_message, self._close)
        self.numbers = itertools.count()
        self.waiting: dict[int, Sent] = {}
        self.audits: dict[int, asyncio.Future[Verdict]] = {}
        self.fault: str | None = None
        self._models: dict[int, Model] = {}

    async def open(self, end: socket.socket) -> None:
        await self.channel.open(end)

    def _on_message(self, message: Any) -> None:
        if isinstance(message, Offer):
            self._mirror(message)
        elif isinstance(message, AuditResult):
            self._end_audit(message.number, message.verdict)
        elif sent := self.waiting.get(message[0]):
            sent.remote.on_answer(sent, *message[1:])

    def _end_audit(self, number: int, verdict: Verdict) -> None:
        if (waiting := self.audits.pop(number, None)) and not waiting.cancelled():
            waiting.set_result(verdict)

    def _mirror(self, offer: Offer) -> None:
        known = self._models
        self._models = {key: known.get(key) or self._model_for(key, info) for key, info, _ in offer.models}
        for key, info, _ in offer.models:
            self._models[key].update(info)
            self._models[key].audits = RemoteAudits(self, key) if info.is_audited else None
        shares = {self._models[key]: share for key, _, share in offer.models}
        self._catalogue.update(shares, offer.problems, offer.unavailable, offer.shadows)

    def _model_for(self, key: int, info: ModelInfo) -> Model:
        """A pipeline runs in the front, which submits to each stage in turn."""
        scheduler, settings = partial(RemoteScheduler, self, key, info.signature, self._settings), self._settings
        return (
            PipelineModel(info, scheduler, settings, self._catalogue)
            if info.stages
            else Model(info, scheduler, settings)
        )

    def _close(self) -> None:
        self.fault = LOST
        for number in list(self.audits):
            self._end_audit(number, Verdict("skipped"))
        while self.waiting:
            sent = next(iter(self.waiting.values()))
            sent.remote.on_answer(sent, sorted(sent.unanswered), NotReady(LOST))
        if not set(self._catalogue).isdisjoint(self._models.values()):  # a newer link may have taken over
            self._catalogue.update({}, [], LOST)
