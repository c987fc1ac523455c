"""The real reconciler, scanner, builders and cache, with a fake clock, source and workers."""

import hashlib
import itertools
import os
from posixpath import normpath

from serrate.compiler.fetching import Preparer
from serrate.core.cache.cache import Cache
from serrate.repository.building import Unwatched, made_for
from serrate.repository.layout import scan, why_empty
from serrate.repository.plan import OpenFailure, WorkerReport
from serrate.repository.reconciler import Reconciler
from serrate.repository.record import read_record, write_record
from serrate.repository.settling import Settler
from serrate.repository.sources import Changed, File, LocalFile, Source, SourceError, stamp_of
from serrate.repository.steps import take_step

DANGLING = None
"""As a file's content."""


class MemorySource(Source):
    folder_name, archive = "models", None

    def __init__(self, copies, location):
        self._copies, self.location, self._writes = copies, location, itertools.count()
        self.files, self.is_down = {}, False

    def put(self, key, content):
        self.files[key] = content.encode() if isinstance(content, str) else content, str(next(self._writes))

    def remove(self, key):
        self.files = {name: file for name, file in self.files.items() if name != key and not name.startswith(f"{key}/")}

    def refresh(self):
        if self.is_down:
            raise SourceError("it is down")

    def names(self, folder):
        start = f"{folder}/".lstrip("/")
        return sorted({key.removeprefix(start).partition("/")[0] for key in self.files if key.startswith(start)})

    def stat(self, key):
        if (key := normpath(key)) not in self.files:
            return File(key, is_folder=True) if self.names(key) else None
        content, stamp = self.files[key]
        return File(key, error="it is a link to nothing") if content is DANGLING else File(key, stamp, len(content))

    def place(self, key):
        return key

    def _fetch(self, file, cancelled):
        self.refresh()
        if self.stat(file.key) != file:
            raise Changed(file.key)
        content = self.files[file.key][0]
        if not (path := self._copies / hashlib.sha256(content).hexdigest()).exists():
            path.write_bytes(content)
            os.utime(path, (1, 1))
        return LocalFile(path, stamp_of(path.stat()), file.key)


class Worker:
    """It does at once all that its plan asks, when it is given a turn."""

    def __init__(self):
        self.serving, self.is_ready = {}, False


class Simulation:
    """`fault(revision)` may say "crash", "hang" or "fail", for what opening it does to a worker."""

    def __init__(self, source, settings, fault=lambda revision: None):
        self.source, self._settings, self._fault, self.now = source, settings, fault, 0.0
        self.restart()

    def restart(self):
        self.workers = {"a": Worker(), "b": Worker()}
        recorded = read_record(self._settings.cache_dir, self.source)
        self.reconciler = Reconciler(self._settings, self.workers, recorded, made_for(self._settings), 1e12)
        self._settler, self._watched = Settler(), {}

    @property
    def plan(self):
        return self.reconciler.plan

    def poll(self, seconds=1.0):
        self.now += seconds
        self._watched = {key: self._watched.get(key, ()) for key in self.reconciler.wanted}
        try:
            listing = self._settler.settle(scan(self.source, self._watched), self.now, 1)
            self.reconciler.observe(listing, why_empty(listing, self.source), self.now)
        except SourceError as error:
            self.reconciler.observe(None, str(error), self.now)
        self._reconcile()

    def build(self, key):
        build, outcome = self.reconciler.builds[key], None
        cache, preparer = Cache(self._settings.cache_dir), Preparer(self._settings, in_process=True)
        try:
            outcome = take_step(build, self.source, cache, preparer)
        except Unwatched as error:
            self._watched[key] = error.args[0]
        except Changed:
            pass
        self.reconciler.finish(build, outcome, self.now)
        self._reconcile()

    def work(self, name):
        plan, worker = self.reconciler.plan_for(name), self.workers[name]
        worker.serving = {(each.name, each.version): each for each in plan.serving}
        worker.is_ready |= bool(worker.serving) and not plan.starting
        faults = {each.key: self._fault(each) for each in (*plan.serving, *plan.next)}
        opened, opening = (
            {key for key, own in faults.items() if own in kinds} for kinds in ([None], ["crash", "hang"])
        )
        failed = {key: OpenFailure("told to fail") for key, own in faults.items() if own == "fail"}
        self.reconciler.report(
            name, WorkerReport(worker.is_ready, frozenset(opened), frozenset(opening), failed), self.now
        )
        self.kill(name, -11) if "crash" in faults.values() else self._reconcile()

    def kill(self, name, status=-9):
        self.reconciler.worker_exited(name, status, self.now)
        self._reconcile()
        self.workers[name] = Worker()
        self.reconciler.report(name, WorkerReport(), self.now)
        self._reconcile()

    def settle(self, rounds=12, hung=()):
        """Builds of the versions in `hung` never end."""
        for _ in range(rounds):
            self.poll()
            for key in list(self.reconciler.builds):
                if key in self.reconciler.builds and key[1] not in hung:
                    self.build(key)
            for name in self.workers:
                self.work(name)

    def _reconcile(self):
        before = self.reconciler.record
        self.reconciler.reconcile(self.now)
        if self.reconciler.record != before:
            write_record(self._settings.cache_dir, self.source, self.reconciler.record)
