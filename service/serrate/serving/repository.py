"""What lies in a model repository: `DIR/<name>/<version>/model.pt2`, or archives with no version."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from serrate.serving.archive import name_of
from serrate.traffic.profile import SUFFIX

ARCHIVE, POLICY = "model.pt2", "versions.toml"
_VERSION = re.compile(r"v?[0-9]+([._T-][0-9]+)*")  # so that `7.tmp` is none

Stamp = tuple[tuple[str, int, int], ...]
"""The name, size and time of some files. It changes whenever they do."""


@dataclass(frozen=True)
class Version:
    archive: Path
    stamp: Stamp

    @property
    def bytes(self) -> int:
        return sum(size for name, size, _ in self.stamp if name == self.archive.name)


@dataclass(frozen=True)
class Folder:
    """A model's directory: its versions and its version policy."""

    versions: dict[str, Version] = field(default_factory=dict)
    policy: Path | None = None
    policy_stamp: Stamp = ()
    error: str | None = None
    """Why it can't be read."""


def scan(source: Path) -> dict[str, Folder]:
    """The models in a repository or a lone archive, by name. Raises `OSError` where `source` can't be listed."""
    if source.is_file():
        return {name_of(source): _lone(source)}
    models = {}
    for entry in _entries(source):
        if entry.is_dir():
            try:
                folder = _folder(entry)
                if folder.versions or folder.policy or not _entries(entry):
                    models[entry.name] = folder
            except OSError as error:
                models[entry.name] = Folder(error=f"can't read {error.filename}: {error.strerror}")
        elif entry.suffix == ".pt2":
            models.setdefault(name_of(entry), _lone(entry))
    return models


def _folder(path: Path) -> Folder:
    versions = {
        entry.name: _version(entry) for entry in _entries(path) if _VERSION.fullmatch(entry.name) and entry.is_dir()
    }
    if not versions and (path / ARCHIVE).exists():
        return _lone(path / ARCHIVE)
    stamp = _stamp([path / POLICY])
    return Folder(versions, path / POLICY if stamp else None, stamp)


def _version(path: Path) -> Version:
    try:
        files = [file for file in _entries(path) if not file.name.endswith(SUFFIX)]  # a profile changes no score
        return Version(path / ARCHIVE, _stamp(files))
    except OSError:  # loading it will say why, and the other versions are not held up
        return Version(path / ARCHIVE, ())


def _lone(archive: Path) -> Folder:
    return Folder({"1": Version(archive, _stamp([archive, archive.with_suffix(".toml")]))})


def _entries(folder: Path) -> list[Path]:
    """Hidden names are for copies in progress, and `lost+found` is the file system's."""
    names = sorted(entry.name for entry in folder.iterdir())
    return [folder / name for name in names if name.isprintable() and name[0] not in "._" and name != "lost+found"]


def _stamp(files: Iterable[Path]) -> Stamp:
    stamp = []
    for file in files:
        with suppress(FileNotFoundError):
            found = file.stat()
            stamp.append((file.name, found.st_size, found.st_ctime_ns))
    return tuple(stamp)
