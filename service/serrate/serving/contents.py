"""What a model is made of: an archive, and the config that is stored in it or lies beside it."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import monotonic

from serrate.core.config_files.model import ModelConfig, parse_model_config
from serrate.core.config_files.source import MEMBERS, config_path, source_beside, stored_source
from serrate.core.settings import Settings
from serrate.core.vocabulary import Vocabulary
from serrate.engine.job import cache_dir_of, explaining
from serrate.graph.pt2.container import identify, open_zip
from serrate.graph.pt2.members import members_of
from serrate.repository.sharing import shared_table

DELTAS = "deltas"


@dataclass(frozen=True)
class Contents:
    """A model's files as they were when read. With the cache, any process can open the same model from it."""

    archive: Path
    identity: str
    """The archive's."""
    config: ModelConfig
    stored: bool = False
    """Whether the archive holds a config."""
    beside: bool = False
    """Whether a config file lies beside it. That one wins."""
    overridden: bool = False
    """Whether there are both, and they differ."""
    read_at: float = field(default_factory=monotonic)
    """By a clock that all processes of the host share."""

    @property
    def origin(self) -> str | None:
        """Where its rules come from, if it has any."""
        if not self.beside:
            return "stored in the archive" if self.stored else None
        if not self.stored:
            return f"from {self.config.path}"
        relation = "in place of the different ones" if self.overridden else "the same as those"
        return f"from {self.config.path}, {relation} stored in the archive"


def read_contents(archive: Path, settings: Settings | None = None) -> Contents:
    """With `settings`, large vocabularies go to their cache. Raises `LoadError` or `ConfigError`."""
    with explaining(archive), open_zip(archive) as (file, zipped):  # opened once, as it may be replaced at any time
        identity, members = identify(file, zipped).identity, members_of(zipped, MEMBERS)
    beside, stored = source_beside(archive), stored_source(archive, members)
    source = beside or stored
    share = partial(shared_table, Vocabulary, cache_dir_of(settings)) if settings else None
    config = parse_model_config(source, share) if source else ModelConfig(config_path(archive))
    overridden = bool(beside and stored and not beside.equals(stored))
    return Contents(archive, identity, config, bool(members), bool(beside), overridden)


def deltas_folder(archive: Path) -> Path:
    """Only a `model.pt2` has its folder to itself."""
    return archive.with_name(DELTAS if archive.name == "model.pt2" else f"{archive.stem}.{DELTAS}")
