"""Where a repository's files are: on a disk, or in a bucket. Both go by keys such as `ads/7/model.pt2`."""

import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from serrate.errors import ConfigError, LoadError


class SourceError(LoadError):
    """The source did not give what it was asked for. It may well do so soon."""


class Changed(LoadError):
    """A file is no longer the one that was listed."""


class File(NamedTuple):
    """A file or a folder as it was listed. Two are equal for as long as nothing has changed it."""

    key: str
    stamp: str = ""
    size: int = 0
    modified: float = 0.0
    is_folder: bool = False
    error: str | None = None
    """Why there is nothing to read under this name, as with a dangling link."""

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]


class LocalFile(NamedTuple):
    """A listed file's contents on this host."""

    path: Path
    stamp: str
    place: str
    """What a message calls it."""

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Raises `Changed` unless all that was read is of the listed file, and `ConfigError` if it can't be read."""
        try:
            with self.path.open("rb") as file:
                try:
                    yield file
                finally:
                    if stamp_of(os.fstat(file.fileno())) != self.stamp:
                        raise Changed(f"{self.place} changed while it was read") from None
        except OSError as error:
            raise ConfigError(f"can't read {self.place}: {error.strerror}") from None

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()


class Source(ABC):
    """One thread at a time may list it, and any may fetch. Everything blocks."""

    location: str
    """Its absolute path or its URL, which tells it from other sources."""
    folder_name: str
    """Of its top folder, after which a `model.pt2` there is named."""
    archive: str | None
    """Where the source is one archive: its key."""
    lists_beside_archive = True
    """Whether the folder of that archive may be listed."""
    is_local = True
    """Whether a fetch costs nothing."""

    def refresh(self) -> None:  # noqa: B027
        """Comes before each pass over the files. Raises `SourceError`."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """What a folder holds, which is nothing if it is not there. Raises `SourceError`."""

    @abstractmethod
    def stat(self, key: str) -> File | None:
        """None if it is not there."""

    @abstractmethod
    def place(self, key: str) -> str:
        """What a message calls it."""

    def label(self, key: str) -> Path:
        """The same, for those who want a path. A URL would lose a slash as one, so a bucket gives the key alone."""
        return Path(key if "://" in (place := self.place(key)) else place)

    def fetch(self, file: File, cancelled: threading.Event | None = None) -> LocalFile:
        """Raises `SourceError`, `Changed`, or `ConfigError` for a name with no file behind it."""
        if file.error or file.is_folder:
            raise ConfigError(f"can't read {self.place(file.key)}: {file.error or 'it is a folder'}")
        return self._fetch(file, cancelled)

    @abstractmethod
    def _fetch(self, file: File, cancelled: threading.Event | None) -> LocalFile: ...

    def keep_only(self, files: Collection[File], paths: Collection[str]) -> None:  # noqa: B027
        """It may forget what it has fetched of other files, unless that lies at one of the `paths`."""


def stamp_of(found: os.stat_result) -> str:
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def path_or_url(text: str) -> Path | str:
    """A URL stays a string."""
    return text if re.match(r"\w+://", text) else Path(text)
