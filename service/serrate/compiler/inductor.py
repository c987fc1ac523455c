"""Gives an engine compiled code: from the cache, or once a background process has built it."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace

from serrate.compiler.fetching import WRITING, Preparer
from serrate.core.cache.entries import EntryRef
from serrate.core.host import usable_memory
from serrate.core.processes.job_main import Progress
from serrate.core.report import Report
from serrate.core.settings import BackendName
from serrate.engine.backends.inductor import missing_tools
from serrate.engine.device import CPU, free_memory, make_current, set_up
from serrate.engine.engine import Engine
from serrate.engine.job import PrepareJob
from serrate.engine.opening import Opened
from serrate.errors import LoadError

log = logging.getLogger(__name__)

COMPILING = "compiling"
_MEMORY_NEEDED = 2.5e9  # for the compiler, beside the model
_GPU_MEMORY_NEEDED = 2e9  # for its context and its trials, beside its own copy of the weights
_START_AFTER_SECONDS = 5.0  # so that a server which is only being tried out starts no compiler
_LOWEST_PRIORITY, _MOST_SECONDS = 19, 86400.0  # on a busy host it gets little of the processor
_OPENED: weakref.WeakKeyDictionary[Engine, Opened] = weakref.WeakKeyDictionary()
"""Keeps each alive for as long as its engine is."""


class Compilation:
    """It holds the model weakly, so that a version which is replaced meanwhile does not stay in memory for it."""

    def __init__(self, opened: Opened, engine: Engine) -> None:
        self._opened, self._engine, self._job = weakref.ref(opened), weakref.ref(engine), opened.job
        _OPENED[engine] = opened

    def obstacle(self) -> str | None:
        """Why there will be no compiled code."""
        opened, settings = self._opened(), self._job.settings
        if opened is None:
            return "the model has been unloaded"
        if settings.shards:
            return "its tables are sharded, and a call to them takes far longer than compiling would save"
        if settings.backend not in (BackendName.AUTO, BackendName.INDUCTOR):
            return f"--backend is {settings.backend}"
        if not (cached := opened.compilable()):
            return "it has no stage of fixed shapes whose rows are independent"
        if not os.access(opened.entry.folder, os.W_OK):
            return "the cache can't be written"
        if opened.is_compiled_and_timed():
            return None
        if not all(cached) and (missing := missing_tools(opened.device)):
            return missing
        if not all(cached) and usable_memory() - opened.report.weight_bytes < _MEMORY_NEEDED:
            return "there is too little memory beside the model; run serrate compile elsewhere"
        if opened.device != CPU and free_memory(opened.device) - opened.report.unfused_bytes < _GPU_MEMORY_NEEDED:
            return f"{opened.device} has too little memory for the compiler; run serrate compile before serving"
        return None

    def start(self, on_change: Callable[[Report], None]) -> None:
        """`on_change` hears how things stand. If that is `COMPILING`, it hears again later, on another thread."""

        def finish() -> None:
            time.sleep(_START_AFTER_SECONDS)
            self._attempt(on_change)

        opened = self._opened()
        if not opened or self._job.settings.backend is BackendName.INDUCTOR:
            return
        if opened.is_compiled_and_timed():
            self._attempt(on_change)
        elif obstacle := self.obstacle():
            on_change(_unused(opened.report, obstacle))
        else:
            on_change(_unused(opened.report, COMPILING))
            threading.Thread(target=finish, name="serrate-compile", daemon=True).start()

    def finish(self, niceness: int = 0) -> Report | None:
        """Blocks until the code is built and tuned, and replaces the engine's plan. Raises `LoadError`."""
        if not (opened := self._opened()):
            return None
        done = opened.is_compiled_and_timed()
        ref, job = opened.entry.ref, replace(self._job, settings=replace(self._job.settings, api_key=()))
        del opened
        if not done:
            preparer = Preparer(replace(job.settings, prepare_seconds=_MOST_SECONDS), niceness)
            try:
                preparer.run(f"{__name__}:compile_and_tune", job, ref, size=0, preload=[WRITING])
            except (LoadError, OSError) as error:
                raise LoadError(f"compiling failed: {str(error).removeprefix('preparing failed: '):.300}") from None
        if (opened := self._opened()) and (engine := self._engine()):
            make_current(opened.device)
            engine.plan = opened.tuned(compiled=True)
        return opened.report if opened else None

    def _attempt(self, on_change: Callable[[Report], None]) -> None:
        try:
            report = self.finish(_LOWEST_PRIORITY)
        except Exception as error:  # whatever it is, it costs only speed
            log.warning("%s runs uncompiled: %s", self._job.archive, error)
            report = _unused(opened.report, str(error)) if (opened := self._opened()) else None
        if report:
            on_change(report)


def _unused(report: Report, reason: str) -> Report:
    return replace(report, unused=report.unused | {"inductor": reason})


def compile_and_tune(job: PrepareJob, prepared: EntryRef, progress: Progress | None) -> None:
    """What the compiling process does. It leaves the code and the routes' timings in the cache, for any server.

    If the code crashes, it does so here, and not in a server.
    """
    device = set_up(job.settings.device, job.settings.threads, job.settings.import_)
    if device != CPU:  # the tables need no second copy there
        job = replace(job, settings=replace(job.settings, tables_on_host=True))
    opened = Opened(job, prepared.open(), device)
    opened.compile()
    opened.tuned(compiled=True)
