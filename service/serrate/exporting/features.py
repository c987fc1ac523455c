"""The config file that an archive carries: read before the slow trace, and fitted to the model after."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from serrate.core.config_files.model import parse_model_config
from serrate.core.config_files.source import ConfigSource, as_members, config_path, source_beside
from serrate.core.config_files.toml import read_bytes
from serrate.core.signature import Signature
from serrate.errors import ConfigError
from serrate.exporting import ExportError
from serrate.graph.pt2.members import add_members


class StoredRules:
    def __init__(self, path: Path) -> None:
        with _refusing():
            self._source = ConfigSource(path, read_bytes(path))
            self._config = parse_model_config(self._source)

    def store_in(self, draft: Path, target: Path, signature: Signature) -> list[str]:
        """Returns what the author should be warned of."""
        with _refusing():  # each file is read once, so that what is stored is what was checked
            names = {entry.vocabulary for entry in self._config.entries_for(signature).values()}
            stored = replace(self._source, stored={name: self._source.read(name) for name in names if name})
            parse_model_config(stored).apply(signature)
        add_members(draft, as_members(stored))
        with suppress(ConfigError):
            if not (beside := source_beside(target)) or beside.equals(stored):
                return []
        return [f"{config_path(target)} lies beside the archive, and wins over the rules stored in it: remove it"]


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ExportError(f"the rules can't be stored with this model: {error}") from error
