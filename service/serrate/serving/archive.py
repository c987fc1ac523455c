"""From an archive on disk to a Model."""

from collections.abc import Callable
from pathlib import Path

from serrate.config import Settings
from serrate.cpus import usable_cpus
from serrate.feature_config import read_feature_config
from serrate.serving.model import Model


def name_of(path: Path) -> str:
    """The file's stem or, for `model.pt2`, its folder's name."""
    return (path.name == "model.pt2" and path.parent.resolve().name) or path.stem


def load_model(
    path: Path, settings: Settings, progress: Callable[[int, int], None], config: Path | None = None
) -> Model:
    """Blocks until the model is loaded, probed and warm. `progress` gets the bytes done and the bytes in all.

    `config` replaces the config file beside the archive.
    """
    feature_config = read_feature_config(path, config)
    from serrate.loading.load import load  # imports torch, which takes seconds and which a front never needs

    threads = settings.threads or max(1, usable_cpus() - 1)  # the event loop needs a core too
    loaded = load(
        path,
        device=settings.device,
        threads=threads,
        cache_dir=settings.cache_dir,
        imports=settings.import_,
        progress=progress,
    )
    rules = feature_config.rules_for(loaded.signature, settings.out_of_range)
    return Model(name_of(path), "1", loaded.signature, loaded.engine, loaded.report, settings, rules)
