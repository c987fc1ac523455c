"""Gets a prepared model from the cache, after having it prepared if it is not there. It needs no torch."""

import logging
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

from serrate.core.cache.entries import Entry, building, open_entry
from serrate.core.host import usable_memory
from serrate.core.subprocess.run import run_in_subprocess
from serrate.engine.job import PrepareJob, explaining
from serrate.errors import LoadError

log = logging.getLogger(__name__)

Progress = Callable[[int, int], None]
"""Gets the bytes done and the bytes in all."""

WRITING = "serrate.compiler.writing"
_BASE_SECONDS, _SLOWEST_BYTES_A_SECOND = 300, 10e6
_MEMORY_SHARE = 0.75


class Apart(NamedTuple):
    """Prepare in a process of its own, where a hang or a crash harms nothing that serves."""

    niceness: int = 0


def fetch(job: PrepareJob, progress: Progress | None = None, apart: Apart | None = None) -> Entry:
    """Of several processes that ask at once, one prepares, and the others wait for it. Raises `LoadError`."""
    with explaining(job.archive):
        try:
            with building(job.cache_dir, job.key):
                entry = open_entry(job.cache_dir, job.key)
                if apart and not (entry and entry.read_note(job.tuning_note())):
                    run_job(f"{WRITING}:prepare_and_tune", job, progress, apart.niceness)
                elif not entry:
                    import_module(WRITING).prepare(job, progress)
                if entry := entry or open_entry(job.cache_dir, job.key, just_checked=True):
                    return entry
                raise LoadError(f"what was prepared in {job.cache_dir} can't be read back: use another --cache-dir")
        except OSError as error:
            if entry := open_entry(job.cache_dir, job.key):
                return entry
            log.warning("can't write to %s (%s), so this process prepares and keeps its own copy", job.cache_dir, error)
        private: Entry = import_module(WRITING).prepare_in_memory(job, progress)
        return private


def run_job(
    function: str, job: PrepareJob, progress: Progress | None, niceness: int, seconds: float | None = None
) -> Any:
    """Within the settings' limits on time and memory."""
    settings = job.settings
    by_size = _BASE_SECONDS + job.archive.stat().st_size / _SLOWEST_BYTES_A_SECOND
    return run_in_subprocess(
        function,
        replace(job, archive=job.archive.absolute(), settings=replace(settings, cache_dir=job.cache_dir, api_key=())),
        seconds=seconds or settings.prepare_seconds or by_size,
        memory=settings.prepare_bytes or int(_MEMORY_SHARE * usable_memory()),
        progress=progress,
        niceness=niceness,
        preload=[WRITING],
    )
