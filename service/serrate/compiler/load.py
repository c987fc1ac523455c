"""From an archive to an engine that is ready to serve."""

from typing import NamedTuple

from serrate.compiler.fetching import fetch
from serrate.core.cache.entries import Entry
from serrate.core.host import size
from serrate.core.report import Report
from serrate.core.signature import Signature
from serrate.engine.device import CPU, free_memory, set_up
from serrate.engine.engine import Engine
from serrate.engine.job import PrepareJob, explaining
from serrate.engine.opening import Opened
from serrate.engine.shards.start import StartShards
from serrate.errors import LoadError

_BATCH_BYTES = 256e6  # left free on a GPU, so that a new version does not fail the batches of those that serve


class Loaded(NamedTuple):
    opened: Opened
    engine: Engine

    @property
    def signature(self) -> Signature:
        return self.opened.signature

    @property
    def report(self) -> Report:
        return self.opened.report


def load(job: PrepareJob, entry: Entry | None = None, start: StartShards | None = None) -> Loaded:
    """Without an `entry`, it is fetched, and prepared in this process if need be. Raises `LoadError`."""
    device = set_up(job.settings.device, job.settings.threads, job.settings.import_)
    entry = entry or fetch(job)
    with explaining(job.archive):
        opened = Opened(job, entry, device, start)
        if device != CPU:
            _require_room(opened)
        return Loaded(opened, opened.engine())


def _require_room(opened: Opened) -> None:
    settings, device = opened.job.settings, opened.device
    tables_elsewhere = settings.tables_on_host or settings.shards
    needed = opened.unfused_bytes if tables_elsewhere else opened.report.weight_bytes
    if needed > (room := max(0, free_memory(device) - _BATCH_BYTES)):
        advice = "" if tables_elsewhere else ", or use --table-dtype or --tables-on-host"
        raise LoadError(f"it needs {size(needed)} on {device}, which has room for {size(room)}: free some{advice}")
