"""From an archive to an engine that is ready to serve."""

from typing import NamedTuple

from serrate.engine.device import set_up
from serrate.engine.engine import Engine
from serrate.prepare.cache import Entry
from serrate.prepare.fetching import fetch
from serrate.prepare.job import Job, explaining
from serrate.prepare.opening import Opened
from serrate.report import Report
from serrate.shards.start import StartShards
from serrate.signature import Signature


class Loaded(NamedTuple):
    opened: Opened
    engine: Engine

    @property
    def signature(self) -> Signature:
        return self.opened.signature

    @property
    def report(self) -> Report:
        return self.opened.report


def load(job: Job, entry: Entry | None = None, start: StartShards | None = None) -> Loaded:
    """Without an `entry`, it is fetched, and prepared in this process if need be. Raises `LoadError`."""
    device = set_up(job.settings.device, job.settings.threads, job.settings.import_)
    entry = entry or fetch(job)
    with explaining(job.archive):
        opened = Opened(job, entry, device, start)
        return Loaded(opened, opened.engine())
