"""Where a model's config file and the files that it names come from: a folder, or the archive."""

import glob
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from serrate.core.config_files.toml import read_bytes
from serrate.errors import ConfigError

FORMAT = 1
MEMBERS = "config/"
"""The names of the archive's members that hold a config start with this."""
SMALL_MEMBERS = f"{MEMBERS}m"
"""And these are the manifest and the config file alone."""
_MANIFEST, _TOML, _FILE = f"{MEMBERS}manifest.json", f"{MEMBERS}model.toml", f"{MEMBERS}files/{{}}"


class _Manifest(msgspec.Struct):
    format: int
    files: list[str] = []
    """As the config file spells them. Their members are numbered, since a name may hold `..`."""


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

    def matching(self, pattern: str) -> list[str]:
        """The names of its files that fit a glob."""
        if self.stored is not None:
            return [name for name in self.stored if fnmatchcase(name, pattern)]
        with suppress(ValueError):  # a null byte
            return sorted(glob.glob(pattern, root_dir=self.path.parent, include_hidden=True))  # noqa: PTH207
        return []

    def equals(self, other: "ConfigSource") -> bool:
        """Whether its config file, and each file that `other` stores, are the same."""
        try:
            return self.toml == other.toml and all(self.read(n) == data for n, data in (other.stored or {}).items())
        except ConfigError:
            return False


def config_path(archive: Path) -> Path:
    return archive.parent / f"{archive.stem}.toml"


def source_beside(archive: Path) -> ConfigSource | None:
    """The file with the archive's stem, if there is one."""
    path = config_path(archive)
    return ConfigSource(path, read_bytes(path)) if path != archive and (path.exists() or path.is_symlink()) else None


def as_members(source: ConfigSource) -> dict[str, bytes]:
    """The config file and those stored with it, byte for byte, as an archive holds them."""
    manifest = _Manifest(FORMAT, sorted(source.stored or ()))
    files = {_FILE.format(number): source.read(name) for number, name in enumerate(manifest.files)}
    return {_MANIFEST: msgspec.json.encode(manifest), _TOML: source.toml, **files}


def stored_source(archive: Path, members: Mapping[str, bytes], with_files: bool = True) -> ConfigSource | None:
    """The reverse of `as_members`. None where the archive has no such members."""
    if not members:
        return None
    try:
        if (found := msgspec.json.decode(members[_MANIFEST])["format"]) > FORMAT:
            raise ConfigError(
                f"{archive}: its rules are in format {found}, and this serrate reads up to {FORMAT}; upgrade serrate"
            )
        names = msgspec.json.decode(members[_MANIFEST], type=_Manifest).files if with_files else []
        files = {name: members[_FILE.format(number)] for number, name in enumerate(names)}
        return ConfigSource(archive / "model.toml", members[_TOML], files)
    except (KeyError, TypeError, msgspec.DecodeError) as error:
        raise ConfigError(f"{archive}: its stored rules are damaged ({error!r:.200}); export it again") from None
