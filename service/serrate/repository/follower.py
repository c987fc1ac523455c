"""Runs the reconciler: polls the source, runs each build on a thread, and tells the workers what to do."""

import asyncio
import logging
import math
import os
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic

from serrate.compiler.fetching import Preparer
from serrate.core.cache.cache import Cache, cache_dir_of
from serrate.core.cache.entries import Entry, EntryMissing, EntryRef
from serrate.core.host import size, usable_memory
from serrate.core.processes.job_main import Progress
from serrate.core.processes.jobs import Cancelled
from serrate.core.settings import Settings
from serrate.core.tasks import Tasks, in_thread
from serrate.errors import LoadError
from serrate.repository.building import Unwatched, made_for
from serrate.repository.events import log_changes
from serrate.repository.layout import Listing, scan, why_empty
from serrate.repository.plan import Plan, Routing, WorkerReport
from serrate.repository.reconciler import Build, Reconciler
from serrate.repository.record import read_record, write_record
from serrate.repository.settling import Settler
from serrate.repository.sources import Changed, File, Source, SourceError
from serrate.repository.sources.bucket import BucketSource
from serrate.repository.sources.disk import DiskSource
from serrate.repository.steps import take_step
from serrate.repository.versions import RETRY_SECONDS, Outcome

log = logging.getLogger(__name__)

START_POLL_SECONDS = {DiskSource: 0.1, BucketSource: 1.0}
"""Between the two looks that must agree, until everything has been tried once."""
IDLE_POLL_SECONDS = 2.0
"""At most, while nothing serves."""
TICK_SECONDS = 1.0
PROGRESS_EVERY_SECONDS = 2.0
NICENESS_WHILE_SERVING = 10  # at 19 a busy server would never get its next version
PROCESS_BYTES = 450e6  # what a worker takes beside its models


def open_source(location: Path | str, settings: Settings) -> Source:
    """A string is a URL. Raises `ConfigError`."""
    return DiskSource(location) if isinstance(location, Path) else BucketSource(location, cache_dir_of(settings))


class Follower:
    """Use it from one event loop. `settings` are an engine's, and `send` gives a worker its plan when that changes."""

    def __init__(
        self, source: Source, settings: Settings, workers: Collection[str], send: Callable[[str, Plan], None]
    ) -> None:
        self._source, self._settings, self._send = source, settings, send
        self._cache_dir, self._tasks, self._settler = cache_dir_of(settings), Tasks(), Settler()
        self._recorded = read_record(self._cache_dir, source)
        self._reconciler = Reconciler(settings, workers, self._recorded, made_for(settings), room_for_weights(settings))
        self._sent: dict[str, Plan | None] = dict.fromkeys(workers)
        self._running: dict[Build, threading.Event] = {}
        self._watched: dict[tuple[str, str], set[str]] = {}
        self._checked: dict[EntryRef, Entry] = {}
        self._reserved = _reserve(self._recorded)
        self._noticed: set[str] = set()
        self._look_now, self._changed = asyncio.Event(), asyncio.Event()
        self._why_empty: str | None = None

    @property
    def plan(self) -> Plan:
        return self._reconciler.plan

    async def run(self, must_serve: bool = False) -> None:
        """Never returns. Raises `LoadError` if the start ends with no version to wait for.

        With `must_serve`, or with one archive as the source, it also does so if none has loaded.
        """
        loops = [asyncio.create_task(work) for work in (self._poll(), self._tick(), self._keep_record())]
        try:
            while self.plan.starting:
                await asyncio.wait(loops, timeout=0.01, return_when=asyncio.FIRST_EXCEPTION)
                for loop in filter(asyncio.Task.done, loops):
                    loop.result()
            if not self.plan.models and (must_serve or self._source.archive or self._why_empty):
                raise LoadError(next((problem.error for problem in self.plan.problems), self._why_empty))
            await asyncio.gather(*loops)
        finally:
            for loop in loops:
                loop.cancel()
            for cancelled in self._running.values():
                cancelled.set()
            if self._changed.is_set():
                write_record(self._cache_dir, self._source, self._reconciler.record)

    def report(self, worker: str, report: WorkerReport) -> None:
        self._reconciler.report(worker, report, monotonic())
        self._reconcile()

    def worker_started(self, worker: str) -> None:
        self._sent[worker] = None
        self.report(worker, WorkerReport())

    def worker_exited(self, worker: str, status: int) -> None:
        self._reconciler.worker_exited(worker, status, monotonic())
        self._reconcile()

    async def _poll(self) -> None:
        while True:
            seconds = min(self._settings.poll_seconds, math.inf if self.plan.models else IDLE_POLL_SECONDS)
            if self.plan.starting:
                seconds = min(seconds, START_POLL_SECONDS.get(type(self._source), seconds))
            self._look_now.clear()
            await self._look(seconds)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._look_now.wait(), seconds)

    async def _look(self, seconds: float) -> None:
        wanted = self._reconciler.wanted
        self._watched = {key: self._watched.get(key, set()) for key in wanted}
        listing: Listing | None = None
        try:
            found = await in_thread(partial(scan, self._source, dict(self._watched)))
        except Exception as error:  # whatever the source does, the next poll must come
            self._why_empty = str(error) if isinstance(error, SourceError) else f"can't follow it: {error!r:.200}"
        else:
            listing = self._settler.settle(found, monotonic(), 0.9 * seconds)
            self._why_empty = why_empty(listing, self._source)
            for why in {why for model in listing.values() for why in model.ignored} - self._noticed:
                self._noticed.add(why)
                log.warning("%s", why)
        self._reconciler.observe(listing, self._why_empty, monotonic())
        self._reconcile()
        if listing:
            await in_thread(partial(self._source.keep_only, self._files_in_use(listing), self._archives_in_use()))

    def _files_in_use(self, listing: Listing) -> list[File]:
        wanted = filter(None, self._reconciler.wanted.values())
        policies = filter(None, (model.policy_file for model in listing.values()))
        return [*policies, *(file for files in wanted for file in (*files.parts, *(files.deltas or ())))]

    def _archives_in_use(self) -> list[str]:
        return [revision.archive.path for revision in self._reconciler.revisions]

    async def _tick(self) -> None:
        """For what time alone brings about, and for entries that were removed."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for ref, entry in list(self._checked.items()):
                if not entry.is_in_cache:
                    del self._checked[ref]
                    self._reconciler.entry_lost(ref)
            self._reconcile()

    async def _keep_record(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            await in_thread(partial(write_record, self._cache_dir, self._source, self._reconciler.record))

    def _reconcile(self) -> None:
        reconciler, before = self._reconciler, self.plan
        reconciler.reconcile(monotonic())
        for build in self._running.keys() - reconciler.builds.values():
            self._running.pop(build).set()
        for build in (build for build in list(reconciler.builds.values()) if build not in self._running):
            self._running[build] = threading.Event()
            self._tasks.start(self._build(build, self._running[build], reconciler.why_no_room(build)))
        if before.models and not self.plan.models:
            self._look_now.set()
        if (record := reconciler.record) != self._recorded:
            self._recorded = record
            self._changed.set()
        in_use = {ref for revision in reconciler.revisions for ref in revision.entries}
        self._checked, self._reserved = (_only(in_use, each) for each in (self._checked, self._reserved))
        if self.plan.models or not (before.starting and self._source.archive):  # or else `run` raises the problem
            log_changes(before, self.plan)
        for worker, sent in self._sent.items():
            if (plan := reconciler.plan_for(worker)) != sent:
                self._sent[worker] = plan
                self._send(worker, plan)

    async def _build(self, build: Build, cancelled: threading.Event, no_room: str | None) -> None:
        niceness = 0 if self.plan.starting else NICENESS_WHILE_SERVING
        preparer = Preparer(self._settings, niceness, _progress(build), cancelled)
        cache = Cache(self._cache_dir, self._checked)

        def work() -> Outcome:
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), niceness)  # on Linux, of this thread alone
            return take_step(build, self._source, cache, preparer)

        outcome: Outcome | None = None
        try:
            outcome = Outcome(None, (no_room,), retry_seconds=RETRY_SECONDS) if no_room else await in_thread(work)
        except Unwatched as error:
            self._watched[build.name, build.version] = error.args[0]
            self._look_now.set()
            await _wait(cancelled)  # as it is once the listing has those files
        except Changed:
            await _wait(cancelled, 4 * self._settings.poll_seconds + TICK_SECONDS)
        except Cancelled:
            pass
        self._checked |= cache.entries
        self._reconciler.finish(build, outcome, monotonic())
        self._reconcile()


async def _wait(cancelled: threading.Event, seconds: float = RETRY_SECONDS) -> None:
    end = monotonic() + seconds
    while not cancelled.is_set() and monotonic() < end:
        await asyncio.sleep(0.05)


def room_for_weights(settings: Settings) -> float:
    """Weights on a GPU take none of the host's memory. Opening them checks the GPU's room."""
    if settings.max_model_bytes:
        return settings.max_model_bytes
    on_gpu = settings.device.startswith("cuda") and not settings.tables_on_host
    return math.inf if on_gpu else usable_memory() - PROCESS_BYTES * (settings.workers or 1)


def _reserve(recorded: dict[str, Routing]) -> dict[EntryRef, Entry]:
    """Opens what served before the restart, or building its successor might evict it. It is checked when it is used."""
    found = {}
    for ref in (ref for routing in recorded.values() for revision, _ in routing.shares for ref in revision.entries):
        with suppress(EntryMissing):
            found[ref] = ref.open()
    return found


def _only(refs: Collection[EntryRef], entries: dict[EntryRef, Entry]) -> dict[EntryRef, Entry]:
    return {ref: entry for ref, entry in entries.items() if ref in refs}


def _progress(build: Build) -> Progress:
    """Logs how far a slow build has come."""
    due = monotonic() + PROGRESS_EVERY_SECONDS

    def report(done: int, total: int) -> None:
        nonlocal due
        if monotonic() >= due:
            due = monotonic() + PROGRESS_EVERY_SECONDS
            log.info("%r, version %s: %s of %s loaded", build.name, build.version, size(done), size(total))

    return report
