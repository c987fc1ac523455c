"""A worker's side of the plan: opens revisions from the cache, and puts those that serve in its catalogue."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, cast

from serrate.core.cache.entries import EntryMissing
from serrate.core.host import release_memory
from serrate.core.settings import Settings
from serrate.core.tasks import Tasks, in_thread
from serrate.engine.placement import Claims, Placement
from serrate.errors import DeviceLost, LoadError, SerrateError
from serrate.repository.plan import OpenFailure, Plan, Shadow, WorkerReport
from serrate.repository.revision import Revision
from serrate.serving.batching.scheduler import Scheduler
from serrate.serving.catalogue import Catalogue
from serrate.serving.model import Model
from serrate.serving.moves import Moves, claims_on
from serrate.serving.opening import check_entries, import_torch, open_revision, start_model
from serrate.serving.pipelines import NoQueue, PipelineModel, pipeline_info
from serrate.serving.updates import Staged, Updates

if TYPE_CHECKING:
    from serrate.compiler.load import Loaded

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 5.0
"""Models are opened one at a time, but none waits for longer than this for one that is slow or hung."""


@dataclass(eq=False)
class _Open:
    """A loaded model, and the revisions that it can switch to."""

    model: Model
    updates: Updates | None = None
    """None for a pipeline, whose every revision is another model."""
    loaded: "Loaded | None" = None
    staged: dict[Revision, Staged] = field(default_factory=dict)

    def is_at(self, revision: Revision) -> bool:
        return self.updates is None or revision == self.updates.revision

    def has(self, revision: Revision) -> bool:
        return self.is_at(revision) or revision in self.staged


class Loader:
    """`report` hears what it has open, and must pass that on at once: opening a model may kill the process."""

    def __init__(self, catalogue: Catalogue, settings: Settings, report: Callable[[WorkerReport], None]) -> None:
        self._catalogue, self._settings, self._report = catalogue, settings, report
        self._plan, self._tasks, self._due = Plan(), Tasks(), asyncio.Event()
        self._open: dict[str, _Open] = {}  # by model key, as is the next
        self._busy: dict[str, tuple[Revision, float]] = {}
        self._failed: dict[str, OpenFailure] = {}
        self._reported = WorkerReport()
        self._is_ready = self._is_replacement = False
        self._moves = Moves(self._placed, self._due.set)
        catalogue.on_release = self._moves.offer_room

    def follow(self, plan: Plan) -> None:
        self._plan = plan
        self._due.set()

    async def run(self, is_replacement: bool = False) -> None:
        """Never returns. Raises `ConfigError` for a device or a module that is not there.

        A replacement for a process that has served checks the cache's entries again, and raises `LoadError` if it is
        left with nothing to serve.
        """
        self._is_replacement = is_replacement
        await in_thread(partial(import_torch, self._settings))
        while True:
            self._due.clear()
            self._step()
            await self._due.wait()

    def _step(self) -> None:
        plan, loop = self._plan, asyncio.get_running_loop()
        serving, wanted = list(plan.serving), [*plan.serving, *plan.next]
        self._forget_all_but(wanted)
        self._publish(serving)
        for revision in (each for each in wanted if each.model_key not in self._busy and each.key not in self._failed):
            if (own := self._open.get(revision.model_key)) is None:
                if revision.stages or self._may_open(revision in serving):
                    self._start(revision, partial(self._load, revision, loop, self._claims_on(revision, wanted)))
            elif own.updates and not own.has(revision):
                self._start(revision, partial(own.updates.stage, revision))
            elif own.updates and revision in serving and not own.is_at(revision):
                between = partial(_between_requests, loop, own.model, own.updates, self._catalogue)
                self._start(revision, partial(own.updates.commit, own.staged[revision], between))
        self._move_next(serving, wanted)
        self._tell(wanted)
        if self._catalogue.lost and not self._is_ready:
            raise DeviceLost(self._catalogue.lost)
        if self._is_replacement and not self._is_ready and not plan.busy:
            self._give_up_if_hopeless(serving)

    def _placed(self) -> dict[str, Placement]:
        found = {key: own.loaded and own.loaded.opened.placement for key, own in self._open.items()}
        return {key: placement for key, placement in found.items() if placement}

    def _claims_on(self, revision: Revision, wanted: list[Revision]) -> Claims:
        placed, loadable = self._placed(), (each for each in wanted if each.key not in self._failed)
        return claims_on(
            revision, loadable, placed, has_company=bool(placed or self._busy or self._catalogue.releasing)
        )

    def _move_next(self, serving: list[Revision], wanted: list[Revision]) -> None:
        """Only while nothing else comes or goes, so that the room which it finds is there to stay."""
        if self._busy or self._catalogue.releasing:
            return
        ready = {each.model_key: each for each in serving if each.model_key in self._open}
        if key := self._moves.take(key for key in ready if self._open[key].model in list(self._catalogue)):
            revision, loop = ready[key], asyncio.get_running_loop()
            self._start(
                revision, partial(self._move, revision, loop, self._claims_on(revision, wanted), self._open[key])
            )

    def _give_up_if_hopeless(self, serving: list[Revision]) -> None:
        """What is missing from the cache is built again. If that has failed, the plan lists it."""
        problems = self._plan.problems
        if not serving:
            raise LoadError(next((problem.error for problem in problems), "no model serves"))
        for each in serving:
            failure = self._failed.get(each.key)
            if failure and (not failure.is_missing or (each.name, each.version, failure.error) in problems):
                raise LoadError(f"{each.name!r}, version {each.version}: {failure.error}")

    def _forget_all_but(self, wanted: list[Revision]) -> None:
        keys, models = {each.key for each in wanted}, {each.model_key for each in wanted}
        self._failed = {key: failure for key, failure in self._failed.items() if key in keys}
        for key in self._open.keys() - models:
            if (model := self._open[key].model) not in list(self._catalogue):
                del self._open[key]
                self._catalogue.discard(model)
        for own in self._open.values():
            own.staged = {revision: staged for revision, staged in own.staged.items() if revision.key in keys}

    def _may_open(self, serves: bool) -> bool:
        """A worker that is starting opens what serves first, so that it is not blamed for what comes next."""
        if not serves and not self._is_ready and any(each.model_key not in self._open for each in self._plan.serving):
            return False
        starts = [start for key, (_, start) in self._busy.items() if key not in self._open]
        return not starts or monotonic() - max(starts) >= PATIENCE_SECONDS

    def _start(self, revision: Revision, work: Callable[[], _Open | Staged | None]) -> None:
        self._busy[revision.model_key] = revision, monotonic()
        asyncio.get_running_loop().call_later(PATIENCE_SECONDS + 0.01, self._due.set)
        self._tasks.start(self._finish(revision, work))

    async def _finish(self, revision: Revision, work: Callable[[], _Open | Staged | None]) -> None:
        try:
            result = await in_thread(work)
        except Exception as error:  # whatever a new revision does, the old ones go on serving
            cause = str(error) if isinstance(error, SerrateError) else f"can't open it: {error!r:.200}"
            if _has_lost_the_device(error):
                self._catalogue.lost = f"the engine is lost, and needs a restart: {cause}"
            self._failed[revision.key] = OpenFailure(cause, isinstance(error, EntryMissing))
            self._tasks.start(asyncio.to_thread(release_memory))
        else:
            if isinstance(result, _Open):
                self._open[revision.model_key] = result
                self._moves.offer_room()
            elif result and (own := self._open.get(revision.model_key)):
                own.staged[revision] = result
        del self._busy[revision.model_key]
        self._due.set()

    def _load(
        self, revision: Revision, loop: asyncio.AbstractEventLoop, claims: Claims, replaces: Placement | None = None
    ) -> _Open:
        if revision.stages:
            return _Open(PipelineModel(pipeline_info(revision), NoQueue, self._settings, self._catalogue))
        if self._is_replacement and not self._is_ready:
            check_entries(revision)
        opened = open_revision(revision, self._settings, claims, replaces)
        model = start_model(opened, partial(loop.call_soon_threadsafe, self._catalogue.notify))
        return _Open(model, opened.updates, opened.loaded)

    def _move(self, revision: Revision, loop: asyncio.AbstractEventLoop, claims: Claims, own: _Open) -> _Open | None:
        """A second copy with a better placement. It takes over as a new version does, or else the first stays."""
        try:
            if not (own.loaded and own.loaded.can_improve(claims)):
                return None
            moved = self._load(revision, loop, claims, own.loaded.opened.placement)
        except Exception as error:
            if _has_lost_the_device(error):
                raise
            log.warning("%r, version %s stays where it is: %s", revision.name, revision.version, error)
            return None
        log.info("%r, version %s now has %s", revision.name, revision.version, moved.model.report.where)
        return moved

    def _publish(self, serving: list[Revision]) -> None:
        """A model's traffic moves once this worker has all of its versions. It is ready once it has every model."""
        plan, catalogue = self._plan, self._catalogue
        published = {model: catalogue.share_of(model) for model in catalogue}

        def model_of(revision: Revision) -> Model | None:
            own = self._open.get(revision.model_key)
            return own.model if own and (own.model in published or own.is_at(revision)) else None

        shares, shadows, behind = dict[Model, float](), dict[str, Shadow](), []
        for name, routing in plan.models.items():
            found = {model: share for revision, share in routing.shares if (model := model_of(revision))}
            shadow = routing.shadow
            if len(found) < len(routing.shares):
                behind.append(name)
                found = {model: share for model, share in published.items() if model.name == name}
                shadow = catalogue.shadows.get(name)
            shares |= found
            shadows |= {name: shadow} if shadow else {}
        self._is_ready |= bool(serving) and not behind and not plan.starting
        unavailable = None if self._is_ready and shares else "the model is still loading"
        if not serving and not plan.starting:
            unavailable = "no model has loaded; the log and /models say why"
        if failure := next((self._failed[each.key] for each in serving if each.key in self._failed), None):
            unavailable = f"this worker can't open what the others serve: {failure.error}"
        state = shares, list(plan.problems), unavailable, shadows
        if state != (published, catalogue.problems, catalogue.unavailable, catalogue.shadows):
            catalogue.update(*state)
            self._open = {
                key: own for key, own in self._open.items() if own.model in shares or own.model not in published
            }

    def _tell(self, wanted: list[Revision]) -> None:
        opened = (each.key for each in wanted if (own := self._open.get(each.model_key)) and own.has(each))
        opening = (revision.key for revision, _ in self._busy.values())
        is_lost = bool(self._catalogue.lost)
        report = WorkerReport(self._is_ready, frozenset(opened), frozenset(opening), dict(self._failed), is_lost)
        if report != self._reported:
            self._reported = report
            self._report(report)


def _has_lost_the_device(error: Exception) -> bool:
    """Loading wraps whatever goes wrong in a `LoadError`."""
    return isinstance(error, DeviceLost) or isinstance(error.__cause__, DeviceLost)


def _between_requests(
    loop: asyncio.AbstractEventLoop, model: Model, updates: Updates, catalogue: Catalogue, change: Callable[[], None]
) -> None:
    """From another thread. The model's info changes with its rows, so that every answer names the right revision."""
    made = Future[None]()

    def make() -> None:
        try:
            change()
            model.update(updates.shown_in(model.info))
            catalogue.notify()
            made.set_result(None)
        except Exception as error:
            made.set_exception(error)

    loop.call_soon_threadsafe(cast(Scheduler, model.scheduler).between_requests, make)
    made.result()
