"""From a revision to a Model. torch is imported only here, and late: it takes seconds, and fronts need none."""

import gc
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from serrate.core.cache.cache import Cache, cache_dir_of
from serrate.core.host import usable_memory
from serrate.core.profile import Profile
from serrate.core.report import Report
from serrate.core.settings import Settings
from serrate.engine.placement import NO_CLAIMS, Claims, Placement
from serrate.engine.summary import summary_of
from serrate.errors import ConfigError
from serrate.repository.building import prepare_job
from serrate.repository.item_sets import items_of
from serrate.repository.mapping import map_config
from serrate.repository.revision import Revision
from serrate.repository.steps import build_here
from serrate.serving.audit import Auditing
from serrate.serving.model import Model, ModelInfo
from serrate.serving.telemetry.metrics import Snapshot
from serrate.serving.updates import Updates

if TYPE_CHECKING:
    from serrate.compiler.load import Loaded


class OpenRevision(NamedTuple):
    info: ModelInfo
    loaded: "Loaded"
    updates: Updates


def import_engine() -> None:
    """All that opens a model. It starts no thread and touches no device, so the process can still fork."""
    import_module("serrate.compiler.inductor")
    import_module("serrate.serving.warmup")


def import_torch(settings: Settings) -> None:
    """What a server does once. Raises `ConfigError` for a device or a module that is not there."""
    from serrate.engine.device import set_up

    import_engine()
    set_up(settings.device, settings.threads, settings.import_)
    gc.collect()
    gc.freeze()  # torch's objects live for good, and every full collection would walk them, mid-request


def open_revision(
    revision: Revision, settings: Settings, claims: Claims = NO_CLAIMS, replaces: Placement | None = None
) -> OpenRevision:
    """It reads only the cache. The last two are as in an `Outlook`. Raises a `SerrateError`."""
    from serrate.compiler.load import Outlook, load
    from serrate.serving.warmup import profile_of

    def profile() -> Profile | None:
        with suppress(ConfigError):  # the warm-up says what is wrong with it
            return profile_of(revision.profile, revision.name, settings)
        return None

    config = map_config(revision.rules)
    job = prepare_job(revision.archive, config, replace(settings, cache_dir=Path(revision.prepared.cache_dir)))
    shards = import_module("serrate.engine.shards.ray").RayShards if settings.shards else None
    summary = summary_of(entry := revision.prepared.open())
    signature, rules = config.apply(summary.signature, settings.out_of_range)
    items_in = partial(items_of, config, signature, rules, summary.padding)
    outlook = Outlook(profile, partial(items_in, revision.item_entries), claims, replaces)
    loaded = load(job, entry, shards, outlook)
    info = ModelInfo(
        *(revision.name, revision.version, signature, loaded.report, rules),
        unknown_features=job.settings.unknown_features,
        rules_origin=revision.rules and revision.rules.origin,
        changes=revision.changes,
    )
    updates = Updates(loaded, revision, items_in)
    return OpenRevision(updates.shown_in(info), loaded, updates)


def open_here(archive: Path, settings: Settings, lenient: bool = False) -> OpenRevision:
    """Builds the revision of one archive and the files beside it, and opens that, all in the caller's thread."""
    from serrate.engine.device import set_up

    set_up(settings.device, settings.threads, settings.import_)
    cache = Cache(cache_dir_of(settings))  # it keeps the entries from eviction until they are open
    return open_revision(build_here(archive, settings, cache, lenient), settings)


def check_entries(revision: Revision) -> None:
    """Reads those that fit in memory again. All were checked before they first served. Raises `EntryMissing`."""
    for ref in revision.entries:
        ref.open(check=len(ref.open().memory) <= usable_memory())


def start_model(opened: OpenRevision, on_info: Callable[[], object] = lambda: None) -> Model:
    """Blocks until the model is warm. Compiling may go on, and then updates the model's info, and calls `on_info`."""
    import torch

    from serrate.compiler.inductor import Compilation
    from serrate.serving.warmup import profile_batches, warm_up, warm_up_searches

    info, loaded, updates = opened
    settings = loaded.opened.job.settings
    auditor = loaded.opened.auditor() if settings.audit_cores else None
    info = replace(info, is_audited=auditor is not None)
    if settings.shards:
        settings = replace(settings, inline_ms=0)  # however quick a call to the shards usually is, it may hang
    typical, warnings = profile_batches(updates.revision.profile, info, settings)
    costs = warm_up(info.signature, loaded.engine, typical), warm_up_searches(info, loaded.engine)
    model = Model.around(info, loaded.engine, settings, *costs)
    if auditor:
        labels = {"model": info.name, "version": info.version}
        model.audits = Auditing(auditor, updates.overlays_of, labels, torch.get_num_threads())
    held = weakref.ref(model)  # a version that is replaced meanwhile must not stay in memory for this

    def show(report: Report) -> None:
        if model := held():
            model.info = replace(model.info, report=replace(report, warnings=(*report.warnings, *warnings)))
            on_info()

    show(loaded.report)
    if settings.compile or (settings.compile is None and loaded.report.device != "cpu"):
        Compilation(loaded.opened, loaded.engine).start(show)
    return model


def compile_archive(path: Path, settings: Settings) -> str:
    """Fills the cache, and says what a server would make of the result."""
    from serrate.compiler.inductor import Compilation

    loaded = open_here(path, settings, lenient=True).loaded
    compilation = Compilation(loaded.opened, loaded.engine)
    if not loaded.opened.compilable():
        return f"no: {compilation.obstacle()}"
    compilation.finish()
    return loaded.engine.plan.sizes_using("inductor") or f"no: {loaded.report.unused['inductor']}"


def gpu_snapshot(device: str) -> Snapshot:
    from serrate.engine.device import device_named, gpu_memory

    used, total = gpu_memory(device_named(device))
    return {("serrate_gpu_memory_used_bytes", device): [used], ("serrate_gpu_memory_total_bytes", device): [total]}
