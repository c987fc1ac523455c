"""From an archive on disk to a Model. torch is imported only here, and late: it takes seconds, and fronts need none."""

import gc
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from serrate.config import Settings
from serrate.config_files.model import read_model_config
from serrate.host import usable_cpus
from serrate.serving.model import Model, ModelInfo
from serrate.serving.warmup import profile_batches
from serrate.telemetry.metrics import Snapshot

if TYPE_CHECKING:
    from serrate.loading.load import Loaded
    from serrate.loading.sharding import Sharding

Progress = Callable[[int, int], None]
"""Gets the bytes done and the bytes in all."""


def name_of(path: Path) -> str:
    """The file's stem or, for `model.pt2`, its folder's name."""
    return (path.name == "model.pt2" and path.parent.resolve().name) or path.stem


def import_torch(settings: Settings) -> None:
    """What a server does once, before any model. Raises `ConfigError` for a device or a module that is not there."""
    from serrate.loading.load import set_up

    set_up(settings.device, settings.threads, settings.import_)
    gc.collect()
    gc.freeze()  # torch's objects live for good, and every full collection would walk them, mid-request


def load_engine(
    path: Path, settings: Settings, progress: Progress | None = None, name: str | None = None, version: str = "1"
) -> tuple[ModelInfo, "Loaded"]:
    config = read_model_config(path)
    from serrate.loading.load import load

    loaded = load(
        path,
        device=settings.device,
        threads=settings.threads or max(1, usable_cpus() - 1),  # the event loop needs a core too
        cache_dir=settings.cache_dir,
        imports=settings.import_,
        progress=progress,
        table_dtype=settings.table_dtype,
        tables_on_host=settings.tables_on_host,
        cuda_graphs=settings.cuda_graphs,
        native=settings.native,
        sharding=_on_ray(settings.shards) if settings.shards else None,
    )
    signature, rules = config.apply(loaded.signature, settings.out_of_range)
    return ModelInfo(name or name_of(path), version, signature, loaded.report, rules), loaded


def _on_ray(shards: int) -> "Sharding":
    from serrate.loading.sharding import Sharding
    from serrate.ray.shards import RayShards

    return Sharding(shards, RayShards)


def load_model(
    path: Path, settings: Settings, progress: Progress | None = None, name: str | None = None, version: str = "1"
) -> Model:
    """Blocks until the model is loaded, probed and warm. Compiling may go on, and then updates the model's info."""
    if settings.shards:
        settings = replace(settings, inline_ms=0)  # however quick a call to the shards usually is, it may hang
    info, loaded = load_engine(path, settings, progress, name, version)
    from serrate.loading.compiling import Compilation
    from serrate.loading.warming import warm_up

    typical, warnings = profile_batches(path, info, settings)
    info = replace(info, report=replace(info.report, warnings=(*info.report.warnings, *warnings)))
    model = Model.around(info, loaded.engine, settings, warm_up(info.signature, loaded.engine, typical))
    held = weakref.ref(model)  # a version that is replaced meanwhile must not stay in memory for this

    def note(compiled: str) -> None:
        if model := held():
            model.info = replace(info, report=replace(info.report, compiled=compiled))

    if settings.compile:
        note(Compilation(path, loaded, settings).start(note))
    return model


def compile_archive(path: Path, settings: Settings) -> str:
    """Fills the cache, and says what a server would make of the result."""
    _, loaded = load_engine(path, settings)
    from serrate.loading.compiling import Compilation

    compilation = Compilation(path, loaded, settings)
    if compilation.path is None:
        return f"no: {compilation.obstacle()}"
    compilation.build()
    return compilation.adopt()


def gpu_snapshot(device: str) -> Snapshot:
    from serrate.engine.device import gpu_memory

    used, total = gpu_memory(device)
    return {("serrate_gpu_memory_used_bytes", device): [used], ("serrate_gpu_memory_total_bytes", device): [total]}
