"""Where a model's config file and the files that it names come from: a folder, or the archive."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from serrate.config_files.toml import as_text, read_bytes
from serrate.errors import ConfigError


@dataclass(frozen=True)
class ConfigSource:
    path: Path
    """Of the config file. For one in an archive it only serves messages: `model.pt2/model.toml`."""
    toml: bytes
    stored: Mapping[str, bytes] | None = None
    """The named files, as the config file spells them. Without it, they are read from its folder."""

    def place(self, name: str) -> Path:
        """What a message calls a named file."""
        return self.path.parent / name

    def read(self, name: str) -> bytes:
        """The one way to a file that the config file names. Raises `ConfigError`."""
        if self.stored is None:
            return read_bytes(self.place(name))
        if name not in self.stored:
            raise ConfigError(f"can't read {self.place(name)}: it is not stored with the model; export it again")
        return self.stored[name]

    def text(self, name: str) -> str:
        return as_text(self.read(name), self.place(name))


def config_path(archive: Path) -> Path:
    return archive.parent / f"{archive.stem}.toml"


def source_beside(archive: Path) -> ConfigSource | None:
    """The file with the archive's stem, if there is one."""
    path = config_path(archive)
    return ConfigSource(path, read_bytes(path)) if path != archive and (path.exists() or path.is_symlink()) else None
