"""A repository's local copy. A file is staged in full, and only then renamed into the folder that is served.

FOLDER/files/NAME/    what is served
FOLDER/staging/       downloads, by digest, and folders on their way in or out
FOLDER/manifest.json  which object each file is; one that it does not vouch for is downloaded again
"""

import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, KeysView
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from serrate.core.cache.files import Chunks, locked
from serrate.core.host import size
from serrate.serving.storage.bucket import Object, StoreError

FORMAT = 1


class _Manifest(msgspec.Struct):
    format: int
    files: dict[str, tuple[str, int, int]]
    """By key: the object's digest, and the size and time of its file."""


class LocalCopy:
    def __init__(self, folder: Path, name: str) -> None:
        self.root = folder / "files" / name
        self._folder, self._staging, self._manifest = folder, folder / "staging", folder / "manifest.json"
        self._files: dict[str, tuple[str, int, int]] = {}

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Servers that share a cache take turns, and each finds what the other has left."""
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with locked(self._folder, fcntl.LOCK_EX):
            self.root.mkdir(parents=True, exist_ok=True)
            self._staging.mkdir(exist_ok=True)
            self._files = self._survey()
            yield

    @property
    def keys(self) -> KeysView[str]:
        return self._files.keys()

    def holds(self, wanted: Object) -> bool:
        return wanted.key in self._files and self._files[wanted.key][0] == wanted.digest

    def find(self, wanted: Object) -> Path | None:
        """Where it lies, be it published or staged."""
        staged = self._staging / wanted.digest
        return self.root / wanted.key if self.holds(wanted) else staged if staged.exists() else None

    def stage(self, wanted: Object, chunks: Chunks) -> Path:
        if wanted.size > (free := shutil.disk_usage(self._staging).free):
            raise OSError(errno.ENOSPC, f"{wanted.key} needs {size(wanted.size)}, and {size(free)} are free")
        with self._scratch() as scratch:
            with scratch.open("wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            if (written := scratch.stat().st_size) != wanted.size:
                raise StoreError(f"the store gave {written} bytes of {wanted.key}, and lists {wanted.size}")
            return scratch.rename(self._staging / wanted.digest)

    def publish(self, objects: Iterable[Object], new_folder: str | None = None) -> None:
        """Renames staged objects into place, in order. Those in `new_folder` appear last, and all at once."""
        new = [each for each in objects if not self.holds(each)]
        with self._scratch() as scratch:
            for each in new:
                inside = new_folder and each.key.startswith(f"{new_folder}/")
                place = scratch / each.key.removeprefix(f"{new_folder}/") if inside else self.root / each.key
                _move(self._staging / each.digest, place)
            if new_folder:
                _move(scratch, self.root / new_folder)
        if new:
            self._files |= {each.key: (each.digest, *self._stamp(each.key)) for each in new}
            self._save()

    def remove(self, key: str) -> None:
        """A file, or a whole folder at once."""
        path = self.root / key
        with self._scratch() as scratch:
            path.rename(scratch)
        self._files = {k: file for k, file in self._files.items() if k != key and not k.startswith(f"{key}/")}
        with suppress(OSError):  # at the first that is not empty
            for folder in Path(key).parents[:-1]:
                (self.root / folder).rmdir()

    def clear_staging(self, keep: Iterable[Object]) -> None:
        digests = {each.digest for each in keep}
        for path in self._staging.iterdir():
            if path.name not in digests:
                _delete(path)

    def _survey(self) -> dict[str, tuple[str, int, int]]:
        known = {}
        with suppress(FileNotFoundError, msgspec.DecodeError):
            manifest = msgspec.json.decode(self._manifest.read_bytes(), type=_Manifest)
            known = manifest.files if manifest.format == FORMAT else {}
        paths = (Path(folder, name) for folder, _, names in os.walk(self.root) for name in names)
        stamps = {(key := str(path.relative_to(self.root))): self._stamp(key) for path in paths}
        return {k: known[k] if known.get(k, ())[1:] == stamp else ("", *stamp) for k, stamp in stamps.items()}

    def _stamp(self, key: str) -> tuple[int, int]:
        found = (self.root / key).lstat()
        return found.st_size, found.st_mtime_ns

    def _save(self) -> None:
        with self._scratch() as scratch:
            scratch.write_bytes(msgspec.json.encode(_Manifest(FORMAT, self._files)))
            scratch.rename(self._manifest)

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """An unused path. Whatever is left there is deleted."""
        path = self._staging / f".{uuid.uuid4().hex}"
        try:
            yield path
        finally:
            _delete(path)


def _move(source: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    source.rename(place)


def _delete(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
