"""The config file that an archive carries: read before the slow trace, and fitted to the model after."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from serrate.config import Settings
from serrate.config_files.model import named_files, parse_model_config
from serrate.config_files.source import ConfigSource, as_members, config_path, source_beside
from serrate.config_files.toml import read_bytes
from serrate.errors import ConfigError
from serrate.exporting import ExportError
from serrate.prepare.document import Document
from serrate.prepare.fetching import fetch
from serrate.prepare.job import job_for


class Features:
    def __init__(self, path: Path) -> None:
        """Each file is read once, so that what is stored is what was checked."""
        with _refusing():
            on_disk = ConfigSource(path, read_bytes(path))
            files = {name: on_disk.read(name) for name in named_files(on_disk)}
            source = ConfigSource(path, on_disk.toml, files)
            self._config = parse_model_config(source)
        self.members = as_members(source, files)

    def check(self, draft: Path, target: Path) -> list[str]:
        """Returns what the author should be warned of. It reads the cache that `verify` left beside `draft`."""
        prepared = fetch(job_for(draft, Settings(device="cpu", cache_dir=draft.parent)))
        with _refusing():
            self._config.apply(msgspec.json.decode(prepared.document, type=Document).signature)
        with suppress(ConfigError):
            beside = source_beside(target)
            if not beside or as_members(beside, named_files(beside)) == self.members:
                return []
        return [f"{config_path(target)} lies beside the archive, and wins over the rules stored in it: remove it"]


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ExportError(f"the rules can't be stored with this model: {error}") from error
