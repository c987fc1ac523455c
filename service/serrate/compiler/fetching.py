"""Gets a prepared model from the cache, after having it prepared if it is not there. It needs no torch."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from serrate.core.cache.cache import Cache
from serrate.core.cache.entries import Entry
from serrate.core.digests import code_on_disk
from serrate.core.host import usable_memory
from serrate.core.processes.job_main import Progress, call
from serrate.core.processes.jobs import run_in_subprocess
from serrate.core.settings import Settings
from serrate.engine.job import PrepareJob, explaining
from serrate.errors import LoadError

WRITING = "serrate.compiler.writing"
_BASE_SECONDS, _SLOWEST_BYTES_A_SECOND = 300, 10e6
_MEMORY_SHARE = 0.75


def time_limit(settings: Settings, size: int) -> float:
    """For preparing files of that many bytes."""
    return settings.prepare_seconds or _BASE_SECONDS + size / _SLOWEST_BYTES_A_SECOND


@dataclass(frozen=True)
class Preparer:
    """Runs heavy work in a child, under the settings' limits, where a hang or a crash harms nothing that serves."""

    settings: Settings
    niceness: int = 0
    progress: Progress | None = None
    cancelled: threading.Event | None = None
    in_process: bool = False
    """For a caller that serves nothing: the work then runs in its own thread, with no limits."""

    def run(
        self, function: str, *arguments: object, size: int, preload: Sequence[str] = (), linger: float | None = None
    ) -> Any:
        """As `run_in_subprocess`. `size` is the bytes that it reads."""
        if self.in_process:
            return call(function, arguments, self.progress)
        return run_in_subprocess(
            function,
            *arguments,
            seconds=time_limit(self.settings, size),
            memory=self.settings.prepare_bytes or int(_MEMORY_SHARE * usable_memory()),
            progress=self.progress,
            niceness=self.niceness,
            preload=preload,
            cancelled=self.cancelled,
            linger=linger,
        )


def fetch(job: PrepareJob, cache: Cache | None = None, preparer: Preparer | None = None, place: str = "") -> Entry:
    """By default it is prepared in this process. A child also tunes it, unless it is for a GPU or for shards.

    `place` is what a message calls the archive, if not by its path.
    """
    settings, preparer = job.settings, preparer or Preparer(job.settings, in_process=True)

    def run(function: str, folder: Path) -> None:
        if not preparer.in_process and code_on_disk(settings.import_) != job.code:
            raise LoadError("serrate, torch or a module of --import has changed while this server ran: restart it")
        sent = replace(job, archive=job.archive.absolute(), settings=replace(settings, cache_dir=folder, api_key=()))
        preparer.run(f"{WRITING}:{function}", sent, size=job.archive_bytes, preload=[WRITING])

    with explaining(place or job.archive):
        entry = (cache or Cache(job.cache_dir)).get(job.key, lambda folder: run("prepare", folder))
        tuned_elsewhere = preparer.in_process or settings.shards or settings.device.startswith("cuda")
        if not tuned_elsewhere and not entry.read_note(job.tuning_note()):
            run("tune", Path(entry.ref.cache_dir))
        return entry
