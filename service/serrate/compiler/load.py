"""From an archive to an engine that is ready to serve, with its tables placed by the room that the GPU has."""

import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import NamedTuple

import torch

from serrate.compiler.fetching import fetch
from serrate.core.cache.entries import Entry
from serrate.core.host import release_memory, size
from serrate.core.items.stored import Items
from serrate.core.profile import Profile
from serrate.core.report import Report
from serrate.core.signature import Signature
from serrate.engine.device import CPU, device_named, memory_of, set_up
from serrate.engine.engine import Engine
from serrate.engine.job import PrepareJob, explaining
from serrate.engine.opening import Opened
from serrate.engine.placement import NO_CLAIMS, Claims, Placement
from serrate.engine.retrievers import value_bytes
from serrate.engine.shards.start import StartShards
from serrate.engine.summary import summary_of
from serrate.errors import LoadError

_PLACING = threading.Lock()  # or two models that load at once would both count on the same room


class Outlook(NamedTuple):
    """What a model's placement on a GPU depends on, beside the model and the free memory."""

    profile: Callable[[], Profile | None] = lambda: None
    items: Callable[[], Items | None] = lambda: None
    claims: Claims = NO_CLAIMS
    replaces: Placement | None = None
    """That of a copy of it which serves, and which this one should improve on."""


class Loaded(NamedTuple):
    opened: Opened
    engine: Engine

    @property
    def signature(self) -> Signature:
        return self.opened.signature

    @property
    def report(self) -> Report:
        return self.opened.report

    def can_improve(self, claims: Claims) -> bool:
        """Whether a copy that is loaded now to replace it would be better placed."""
        placement, device = self.opened.placement, device_named(self.opened.job.settings.device)
        return bool(placement and placement.improved(memory_of(device), claims))


def load(
    job: PrepareJob, entry: Entry | None = None, start: StartShards | None = None, outlook: Outlook | None = None
) -> Loaded:
    """Without an `entry`, it is fetched, and prepared in this process if need be. Raises `LoadError`."""
    device = set_up(job.settings.device, job.settings.threads, job.settings.import_)
    entry = entry or fetch(job)
    with explaining(job.archive), nullcontext() if device == CPU else _PLACING:
        opened = open_placed(job, entry, device, start, outlook)
        return Loaded(opened, opened.engine())


def open_placed(
    job: PrepareJob,
    entry: Entry,
    device: torch.device,
    start: StartShards | None = None,
    outlook: Outlook | None = None,
) -> Opened:
    if device == CPU:
        return Opened(job, entry, device, start)
    profile, items, claims, replaced = outlook or Outlook()
    wanted = replaced or Placement.of(
        summary_of(entry).report, profile(), job.settings.tables_on_host, value_bytes(entry, items())
    )

    def opened() -> Opened:
        memory = memory_of(device)
        if placement := replaced.improved(memory, claims) if replaced else wanted.first(memory, claims):
            return Opened(job, entry, CPU if placement.is_waiting else device, start, placement)
        if replaced:
            raise LoadError(f"the room on {device} has been taken")
        raise LoadError(
            f"the weights that are not fused tables need {size(wanted.weight_bytes)} on {device}, which has room for "
            f"{size(memory.room_for_weights)}: free some, or use --device cpu"
        )

    with suppress(torch.OutOfMemoryError):  # another process has taken the room since it was measured
        return opened()
    release_memory()
    return opened()
