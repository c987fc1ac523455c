"""From an archive on disk to a Model. torch is imported only here, and late: it takes seconds, and fronts need none."""

import gc
import weakref
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from serrate.compiler.fetching import Apart, Progress, fetch
from serrate.core.cache.entries import Entry
from serrate.core.host import usable_cpus
from serrate.core.items import ItemTable
from serrate.core.report import Report
from serrate.core.settings import Settings
from serrate.engine.job import PrepareJob, installed_code
from serrate.serving.changes import Interface
from serrate.serving.contents import Contents, read_contents
from serrate.serving.model import Model, ModelInfo
from serrate.serving.searching import Searching
from serrate.serving.telemetry.metrics import Snapshot
from serrate.serving.updates import Updates
from serrate.serving.warmup import profile_batches, warm_up

if TYPE_CHECKING:
    from serrate.compiler.load import Loaded


@dataclass(frozen=True)
class ModelFiles:
    """A model's contents, and the job of preparing them for this process."""

    job: PrepareJob
    contents: Contents
    entry: Entry | None = None
    """Without one, it is prepared by whoever opens it."""


def name_of(path: Path) -> str:
    """The file's stem or, for `model.pt2`, its folder's name."""
    return (path.name == "model.pt2" and path.parent.resolve().name) or path.stem


def import_torch(settings: Settings) -> None:
    """What a server does once. Raises `ConfigError` for a device or a module that is not there."""
    from serrate.engine.device import set_up

    import_module("serrate.compiler.inductor")  # and with it all that opens a model
    set_up(settings.device, settings.threads, settings.import_)
    gc.collect()
    gc.freeze()  # torch's objects live for good, and every full collection would walk them, mid-request


def files_of(path: Path, settings: Settings) -> ModelFiles:
    return files_for(read_contents(path, settings), settings)


def files_for(contents: Contents, settings: Settings) -> ModelFiles:
    threads = settings.threads or max(1, usable_cpus() - 1)  # the event loop needs a core too
    own = replace(contents.config.over(settings), threads=threads)
    job = PrepareJob(
        contents.archive,
        own,
        contents.config.batching,
        contents.identity,
        installed_code(),
        bool(contents.config.items),
    )
    return ModelFiles(job, contents)


def prepare_apart(contents: Contents, settings: Settings, progress: Progress, niceness: int) -> ModelFiles:
    """Blocks until it is in the cache. This process needs no torch for that."""
    files = files_for(contents, settings)
    return replace(files, entry=fetch(files.job, progress, Apart(niceness)))


def open_engine(files: ModelFiles, name: str | None = None, version: str = "1") -> tuple[ModelInfo, "Loaded"]:
    from serrate.compiler.load import load

    job = files.job
    loaded = load(
        job, files.entry, import_module("serrate.engine.shards.ray").RayShards if job.settings.shards else None
    )
    signature, rules = files.contents.config.apply(loaded.signature, job.settings.out_of_range)
    facts = name or name_of(job.archive), version, signature, loaded.report, rules, files.contents
    return ModelInfo(*facts, unknown_features=job.settings.unknown_features), loaded


def open_model(
    files: ModelFiles,
    name: str | None = None,
    version: str = "1",
    previous: Interface | None = None,
    last_items: ItemTable | None = None,
) -> Model:
    """Blocks until the model is checked and warm. Compiling may go on, and then updates the model's info.

    `last_items` serve if the items' file is bad.
    """
    info, loaded = open_engine(files, name, version)
    updates = Updates(info, files.contents, loaded.opened, last_items)
    info = updates.shown_in(replace(info, previous=previous))
    from serrate.compiler.inductor import Compilation

    settings = files.job.settings
    if settings.shards:
        settings = replace(settings, inline_ms=0)  # however quick a call to the shards usually is, it may hang
    typical, warnings = profile_batches(files.job.archive, info, settings)
    model = Model.around(info, loaded.engine, settings, warm_up(info.signature, loaded.engine, typical))
    model.updates, model.searcher = updates, Searching(updates.search, settings) if info.items else None
    held = weakref.ref(model)  # a version that is replaced meanwhile must not stay in memory for this

    def show(report: Report) -> None:
        if model := held():
            model.info = replace(model.info, report=replace(report, warnings=(*report.warnings, *warnings)))

    show(loaded.report)
    if settings.compile or (settings.compile is None and loaded.report.device != "cpu"):
        Compilation(loaded.opened, loaded.engine).start(show)
    return model


def compile_archive(path: Path, settings: Settings) -> str:
    """Fills the cache, and says what a server would make of the result."""
    _, loaded = open_engine(files_of(path, settings))
    from serrate.compiler.inductor import Compilation

    compilation = Compilation(loaded.opened, loaded.engine)
    if not loaded.opened.compilable():
        return f"no: {compilation.obstacle()}"
    compilation.finish()
    return loaded.report.compiled


def gpu_snapshot(device: str) -> Snapshot:
    from serrate.engine.device import device_named, gpu_memory

    used, total = gpu_memory(device_named(device))
    return {("serrate_gpu_memory_used_bytes", device): [used], ("serrate_gpu_memory_total_bytes", device): [total]}
