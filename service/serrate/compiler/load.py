"""From an archive to an engine that is ready to serve, with its tables placed by the room that the GPU has."""

import threading
from collections.abc import Callable
from dataclasses import replace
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
from serrate.engine.placement import Placement
from serrate.engine.retrievers import value_bytes
from serrate.engine.shards.start import StartShards
from serrate.engine.summary import summary_of
from serrate.errors import LoadError

_PLACING = threading.Lock()  # or two models that load at once would both count on the same room


class Outlook(NamedTuple):
    """What a model's placement on a GPU depends on, beside the model and the free memory."""

    profile: Callable[[], Profile | None] = lambda: None
    items: Callable[[], Items | None] = lambda: None
    predecessor_bytes: int = 0
    """What the model's other versions hold of the GPU."""
    placement: Placement | None = None
    """From `Loaded.better_placement`."""


class Loaded(NamedTuple):
    opened: Opened
    engine: Engine

    @property
    def signature(self) -> Signature:
        return self.opened.signature

    @property
    def report(self) -> Report:
        return self.opened.report

    def better_placement(self) -> Placement | None:
        """For a copy that is loaded now to replace it, if the GPU has come to have room for one."""
        placement, settings = self.opened.placement, self.opened.job.settings
        if not placement or not (placement.on_host or placement.is_waiting):
            return None
        with _PLACING:
            return placement.improved(memory_of(device_named(settings.device)))


def load(
    job: PrepareJob, entry: Entry | None = None, start: StartShards | None = None, outlook: Outlook | None = None
) -> Loaded:
    """Without an `entry`, it is fetched, and prepared in this process if need be. Raises `LoadError`."""
    device = set_up(job.settings.device, job.settings.threads, job.settings.import_)
    entry = entry or fetch(job)
    with explaining(job.archive):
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
    profile, items, predecessor_bytes, given = outlook or Outlook()
    wanted = given or Placement.of(
        summary_of(entry).report, profile(), job.settings.tables_on_host, value_bytes(entry, items())
    )

    def opened(placement: Placement) -> Opened:
        return Opened(job, entry, CPU if placement.is_waiting else device, start, placement)

    with _PLACING:
        try:
            return opened(given or _placed(wanted, device, predecessor_bytes))
        except torch.OutOfMemoryError:  # another process has taken the room since it was measured
            pass
        release_memory()
        return opened(_placed(wanted, device, predecessor_bytes))


def _placed(wanted: Placement, device: torch.device, predecessor_bytes: int) -> Placement:
    memory = memory_of(device)
    if wanted.weight_bytes <= memory.room_for_weights:
        return wanted.within(memory)
    if wanted.weight_bytes <= memory._replace(free=memory.free + predecessor_bytes).room_for_weights:
        return replace(wanted, on_gpu=frozenset(), is_waiting=True)
    raise LoadError(
        f"the weights that are not fused tables need {size(wanted.weight_bytes)} on {device}, which has room for "
        f"{size(memory.room_for_weights)}: free some, or use --device cpu"
    )
