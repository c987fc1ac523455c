"""Local copies of a bucket's objects, fetched in ranges, several at a time, and resumed from where they stopped."""

import errno
import fcntl
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from serrate.core.cache.cache import cache_dirs
from serrate.core.cache.files import locked
from serrate.core.digests import digest
from serrate.core.host import size
from serrate.core.processes.jobs import Cancelled
from serrate.repository.sources import File, SourceError

RANGE_BYTES, RANGES_AT_ONCE = 8 << 20, 8
KEEP_SECONDS = 600.0
"""For a copy that this server no longer wants, since another that shares the cache may."""

ReadRange = Callable[[File, int, int], bytes]


class Downloads:
    """Each copy has a folder that is named after the object's key and stamp. Until it is whole, it is hidden."""

    def __init__(self, cache_dir: Path, bucket: str, read_range: ReadRange) -> None:
        self._cache_dir, self._bucket, self._read_range = cache_dir, digest(bucket), read_range
        self._used: set[Path] = set()
        self._tidied = time.monotonic()

    def fetch(self, file: File, cancelled: threading.Event | None) -> Path:
        """Raises `SourceError`, `Cancelled`, and whatever reading a range does."""
        for cache_dir in cache_dirs(self._cache_dir):
            self._used.add(parent := cache_dir / "downloads" / self._bucket)
            try:
                return self._fetch_into(parent / digest(file), file, cancelled)
            except OSError as error:
                cause = error.strerror
        raise SourceError(f"can't copy {file.key} to {self._cache_dir}: {cause}; mend that, or set --cache-dir")

    def keep_only(self, files: Collection[File], paths: Collection[str]) -> None:
        if time.monotonic() - self._tidied < KEEP_SECONDS / 10:
            return
        self._tidied, wanted = time.monotonic(), {*map(digest, files), *(Path(path).parent.name for path in paths)}
        for folder in [folder for parent in list(self._used) for folder in parent.glob("*")]:
            with suppress(OSError):
                if folder.name in wanted:
                    os.utime(folder)
                elif time.time() - folder.stat().st_mtime > KEEP_SECONDS:
                    shutil.rmtree(folder)

    def _fetch_into(self, folder: Path, file: File, cancelled: threading.Event | None) -> Path:
        whole, part = folder / "whole", folder / ".part"
        with suppress(OSError):
            if whole.stat().st_size == file.size:
                return whole
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with locked(folder, fcntl.LOCK_EX):
            if not whole.exists() or whole.stat().st_size != file.size:
                self._resume(part, file, cancelled)
                os.utime(part, (file.modified, file.modified))  # a prepared model's key has its archive's time
                part.replace(whole)
        return whole

    def _resume(self, part: Path, file: File, cancelled: threading.Event | None) -> None:
        """Ranges are written in order, so the part's size says how far it has come."""
        pool, reading = ThreadPoolExecutor(RANGES_AT_ONCE, "serrate-download"), deque[Future[bytes]]()
        try:
            with part.open("ab") as output:
                if (needed := file.size - output.tell()) > (free := shutil.disk_usage(part.parent).free):
                    raise OSError(errno.ENOSPC, f"it needs {size(needed)}, and {size(free)} are free")
                starts = deque(range(output.tell(), file.size, RANGE_BYTES))
                while starts or reading:
                    while starts and len(reading) < RANGES_AT_ONCE:
                        start = starts.popleft()
                        reading.append(pool.submit(self._read_range, file, start, min(start + RANGE_BYTES, file.size)))
                    output.write(reading.popleft().result())
                    if cancelled and cancelled.is_set():
                        raise Cancelled
                output.flush()
                os.fsync(output.fileno())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
