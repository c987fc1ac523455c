"""The cache's folders: publishing, locking, removing and evicting them, safely among processes.

Under `<cache_dir>/models/`, each kind of thing has its own `flock`, so nothing depends on a process ending cleanly:

    KEY/             exclusive, briefly, to take it away
    KEY/data.bin     shared, by every map of it
    .KEY.lock        exclusive, by whoever prepares or evicts that key
    .scratch-*/      exclusive, by its writer; an unlocked one is garbage
"""

import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from serrate.core.cache.files import is_at, locked, opened

DATA = "data.bin"
MAX_UNUSED_BYTES = 10**9
MAX_UNUSED_FOLDERS = 200
_SPARE_BYTES = 16 << 20  # for the small files beside the data
_IF_FREE = fcntl.LOCK_EX | fcntl.LOCK_NB


@contextmanager
def key_lock(folder: Path, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Lock a key, whether or not it has a folder. The lock's file lasts only as long as the lock."""
    path = folder.with_name(f".{folder.name}.lock")
    with locked(path, operation, os.O_RDWR | os.O_CREAT):
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` if the block succeeds."""
    with ExitStack() as stack:
        descriptor = None
        while descriptor is None:
            scratch = _scratch_beside(folder)
            scratch.mkdir(mode=0o700)
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            with suppress(FileNotFoundError):  # another writer took it for garbage before it was locked
                descriptor = stack.enter_context(locked(scratch, fcntl.LOCK_EX))
        yield scratch
        while True:
            try:
                scratch.rename(folder)
                return
            except NotADirectoryError:
                folder.unlink(missing_ok=True)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
            with suppress(FileNotFoundError), opened(folder) as old:
                if garbage := _take_away(folder, old):
                    stack.callback(_delete, garbage)


def remove(folder: Path, descriptor: int) -> None:
    """Remove the open folder, unless another has taken its place. Maps of its data stay valid."""
    if garbage := _take_away(folder, descriptor):
        _delete(garbage)


def remove_leftovers(cache_dir: Path) -> None:
    """Remove what killed processes left."""
    for pattern in ("models/.scratch-*", "models/.*.lock"):
        for path in cache_dir.glob(pattern):
            with suppress(OSError), locked(path, _IF_FREE):
                _delete(path)


def evict(models: Path, room: int) -> None:
    """Remove unused folders, least recently opened first, until they are within the limits and `room` bytes are free.

    Without this, a model retrained every hour would fill the disk.
    """
    unused = []
    for folder in models.glob("[!.]*"):
        with suppress(OSError), _unused(folder):
            unused.append((folder.stat().st_mtime_ns, folder, sum(file.stat().st_size for file in folder.iterdir())))
    count, total = len(unused), sum(size for _, _, size in unused)
    for _, folder, size in sorted(unused):
        within_limits = count <= MAX_UNUSED_FOLDERS and total <= MAX_UNUSED_BYTES
        if within_limits and shutil.disk_usage(models).free >= room + _SPARE_BYTES:
            return
        with suppress(OSError), _unused(folder), opened(folder) as descriptor:
            remove(folder, descriptor)
        count, total = count - 1, total - size


@contextmanager
def _unused(folder: Path) -> Iterator[None]:
    """Keep everyone from mapping or preparing a folder. Raises `BlockingIOError` if someone already does."""
    with key_lock(folder, _IF_FREE), ExitStack() as stack:
        with suppress(FileNotFoundError):
            stack.enter_context(locked(folder / DATA, _IF_FREE))
        yield


def _take_away(folder: Path, descriptor: int) -> Path | None:
    """Rename the open folder to garbage, so that nobody sees it half deleted."""
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    return folder.rename(_scratch_beside(folder)) if is_at(descriptor, folder) else None


def _scratch_beside(folder: Path) -> Path:
    return folder.with_name(f".scratch-{uuid.uuid4().hex}")


def _delete(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()  # if it is a file
