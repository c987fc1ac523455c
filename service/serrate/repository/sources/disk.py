"""A repository, or one archive, on a disk. serrate never writes there."""

import os
import stat
import threading
from pathlib import Path

from serrate.repository.sources import File, LocalFile, Source, SourceError, stamp_of


class DiskSource(Source):
    def __init__(self, path: Path, is_archive: bool = False) -> None:
        is_archive = is_archive or path.is_file() or (path.suffix == ".pt2" and not path.is_dir())
        self._root = path.parent if is_archive else path
        self.archive = path.name if is_archive else None
        self.location, self.folder_name = str(path.absolute()), self._root.resolve().name

    def refresh(self) -> None:
        try:
            self._root.stat()
        except OSError as error:
            raise SourceError(f"can't read {self.place(self.archive or '')}: {error.strerror}") from None

    def names(self, folder: str) -> list[str]:
        path = self._root / folder
        try:
            return sorted(os.listdir(path))  # noqa: PTH208
        except (OSError, ValueError) as error:
            if (found := self.stat(folder)) is None:
                return []
            raise SourceError(f"can't read {path}: {found.error or getattr(error, 'strerror', error)}") from None

    def stat(self, key: str) -> File | None:
        path = os.path.join(self._root, key)  # noqa: PTH118  # each poll comes here for every file, and Path is slow
        try:
            found = os.stat(path)  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError, ValueError):  # rules may name anything
            return File(key, error="it is a link to nothing") if os.path.lexists(path) else None
        except OSError as error:
            return File(key, error=error.strerror)
        if stat.S_ISDIR(found.st_mode):
            return File(key, is_folder=True)
        if not stat.S_ISREG(found.st_mode):
            return File(key, error="it is not a regular file")
        return File(key, stamp_of(found), found.st_size, found.st_mtime)

    def place(self, key: str) -> str:
        return str(self._root / key)

    def _fetch(self, file: File, cancelled: threading.Event | None) -> LocalFile:
        return LocalFile(self._root / file.key, file.stamp, self.place(file.key))
