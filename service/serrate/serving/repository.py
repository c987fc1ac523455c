"""What lies in a model repository: `DIR/<name>/<version>/model.pt2`, or archives with no version."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from serrate.core.config_files.model import file_patterns
from serrate.core.config_files.source import ConfigSource, config_path, source_beside
from serrate.errors import ConfigError
from serrate.serving.archive import name_of
from serrate.serving.contents import DELTAS
from serrate.serving.traffic.profile import SUFFIX

ARCHIVE, POLICY = "model.pt2", "versions.toml"
_VERSION = re.compile(r"v?[0-9]+([._T-][0-9]+)*")  # so that `7.tmp` is none

Stamp = tuple[tuple[str, int, int], ...]
"""The path, size and time of some files. It changes whenever they do."""


@dataclass(frozen=True)
class Version:
    archive: Path
    stamp: Stamp
    """Of what the model is made of: the archive, its config file and each file that this names. A change reloads it."""
    rest: Stamp = ()
    """Of the other entries in its folder. They too must lie still before it loads, but a change reloads nothing."""

    @property
    def bytes(self) -> int:
        return sum(size for name, size, _ in self.stamp if name == str(self.archive))


@dataclass(frozen=True)
class Folder:
    """A model's directory: its versions and its version policy."""

    versions: dict[str, Version] = field(default_factory=dict)
    policy: Path | None = None
    policy_stamp: Stamp = ()
    error: str | None = None
    """Why it can't be read."""
    ignored: tuple[Path, ...] = ()
    """Folders that hold an archive, and whose names are no version's."""


def scan(source: Path) -> dict[str, Folder]:
    """The models in a repository or a lone archive, by name. Raises `OSError` where `source` can't be listed."""
    if source.is_file():
        return {name_of(source): _lone(source)}
    models = {}
    for entry in _entries(source):
        if entry.is_dir():
            try:
                folder = _folder(entry)
                is_new = not _entries(entry) and entry.name.rpartition(".")[2] != DELTAS
                if folder.versions or folder.policy or folder.ignored or is_new:
                    models[entry.name] = folder
            except OSError as error:
                models[entry.name] = Folder(error=f"can't read {error.filename}: {error.strerror}")
        elif entry.suffix == ".pt2":
            models.setdefault(name_of(entry), _lone(entry))
    return models


def is_version(name: str) -> bool:
    return bool(_VERSION.fullmatch(name))


def _folder(path: Path) -> Folder:
    folders = [entry for entry in _entries(path) if entry.is_dir()]
    versions = {entry.name: _version(entry) for entry in folders if is_version(entry.name)}
    ignored = tuple(entry for entry in folders if entry.name not in versions and _stamp([entry / ARCHIVE]))
    if not versions and (path / ARCHIVE).exists():
        return _lone(path / ARCHIVE, ignored)
    stamp = _stamp([path / POLICY])
    return Folder(versions, path / POLICY if stamp else None, stamp, ignored=ignored)


def _version(path: Path) -> Version:
    stamp = stamp_of(path / ARCHIVE)
    rest: Stamp = ()
    with suppress(OSError):  # loading it will say why, and the other versions are not held up
        rest = _stamp(file for file in _entries(path) if not file.name.endswith((SUFFIX, DELTAS)))  # they keep changing
    return Version(path / ARCHIVE, stamp, tuple(sorted({*rest} - {*stamp})))


def _lone(archive: Path, ignored: tuple[Path, ...] = ()) -> Folder:
    return Folder({"1": Version(archive, stamp_of(archive))}, ignored=ignored)


def stamp_of(archive: Path) -> Stamp:
    """Of all that the model is made of, wherever it lies."""
    config = _stamp([config_path(archive)])
    named: list[Path] = []
    with suppress(ConfigError):  # loading it will say why
        source, patterns = _file_patterns(archive, config)
        named = [source.place(name) for pattern in patterns for name in source.matching(pattern)] if source else []
    return _stamp([archive]) + config + _stamp(named)


@lru_cache(4096)
def _file_patterns(archive: Path, config: Stamp) -> tuple[ConfigSource | None, list[str]]:
    """The config file is read again only when it has changed."""
    source = source_beside(archive) if config else None
    return source, sorted(file_patterns(source)) if source else []


def why_ignored(folder: Path) -> str:
    return f"{folder} is ignored: a version's name is numbers, as in 42, v1.10 or 20261225-1500"


def _entries(folder: Path) -> list[Path]:
    """Hidden names are for copies in progress, and `lost+found` is the file system's."""
    names = sorted(entry.name for entry in folder.iterdir())
    return [folder / name for name in names if name.isprintable() and name[0] not in "._" and name != "lost+found"]


def _stamp(files: Iterable[Path]) -> Stamp:
    stamp = []
    for file in files:
        with suppress(OSError, ValueError):  # a config file may name anything
            found = file.stat()
            stamp.append((str(file), found.st_size, found.st_ctime_ns))
    return tuple(stamp)
