"""The objects under a URL in S3, Google Cloud Storage or Azure. All use of obstore is here."""

import os
import posixpath
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

from serrate.errors import ConfigError
from serrate.repository.sources import Changed, File, LocalFile, Source, SourceError, stamp_of
from serrate.repository.sources.downloads import Downloads

SCHEMES = ("s3", "gs", "az")
TRIES_WITHOUT_PROGRESS = 3

_ENDPOINT_VARIABLE = re.compile(r"(AWS|GOOGLE|AZURE)_(\w*_)?(ENDPOINT(_URL\w*)?|BASE_URL|ACCOUNT_NAME)")
_ADVICE = {
    "NoSuchBucket|ContainerNotFound": "there is no such bucket",
    "InvalidAccessKeyId|SignatureDoesNotMatch|AuthenticationFailed|ExpiredToken": "the store refuses the credentials",
    "AccessDenied|AuthorizationPermissionMismatch|403 Forbidden": "these credentials may not list and read it",
    "redirect without LOCATION": "the bucket is in another region; set AWS_REGION",
    r"169\.254\.169\.254|metadata\.google\.internal": "there are no credentials in the environment, nor from the host",
    "ConnectionRefused|TimedOut|dns error": "the store does not answer",
}


class BucketSource(Source):
    """Credentials, region and endpoint come from the environment. Nothing is asked of the store until it is listed.

    A repository is listed whole, once for each pass. Beside one archive, each file is asked for by its name.
    """

    lists_beside_archive = is_local = False

    def __init__(self, url: str, cache_dir: Path) -> None:
        scheme, _, rest = url.partition("://")
        if scheme not in SCHEMES:
            raise ConfigError(f"can't serve from {scheme}://; give a path, or a URL with s3://, gs:// or az://")
        name, *folders = rest.rstrip("/").split("/")
        if not re.fullmatch(r"\w[\w.-]*", name) or {"", ".", ".."} & {*folders}:
            raise ConfigError(f"expected {scheme}://BUCKET/FOLDER, with credentials in the environment and not the URL")
        if find_spec("obstore") is None:
            raise ConfigError(f"{scheme}:// needs obstore: in serrate's folder, run pip install '.[storage]'")
        from obstore.store import AzureStore, GCSStore, S3Store

        self.archive = folders.pop() if folders and folders[-1].endswith(".pt2") else None
        self._url, self.folder_name = "/".join([f"{scheme}:/", name, *folders]), [name, *folders][-1]
        endpoint = sorted(pair for pair in os.environ.items() if _ENDPOINT_VARIABLE.fullmatch(pair[0]))
        self.location = repr((self._url, self.archive, endpoint))  # the same URL at another endpoint is another source
        self._downloads = Downloads(cache_dir, self.location, self._read_range)
        self._files: dict[str, File] = {}
        self._folders: dict[str, set[str]] = {}
        with self._explaining("use", ""):
            self._store = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}[scheme](
                name,
                prefix="/".join(folders) or None,
                # A range may take as long as it keeps moving. The next poll is the real retry.
                client_options={"connect_timeout": "5s", "read_timeout": "20s", "timeout": "24h", "allow_http": True},
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)},
            )

    def refresh(self) -> None:
        self._files, self._folders = {}, {}
        if not self.archive:
            self._list("")

    def names(self, folder: str) -> list[str]:
        folder = _normal(folder)
        if self.archive and not folder.startswith(("..", "/")):
            self._list(folder)
        if (found := self._files.get(folder)) and found.error:
            raise SourceError(f"can't list {self.place(folder)}: {found.error}")
        return sorted(self._folders.get(folder, ()))

    def stat(self, key: str) -> File | None:
        key = _normal(key)
        if self.archive and key not in self._files and key.isprintable() and not key.startswith(("..", "/")):
            with self._explaining("read", key), suppress(FileNotFoundError):
                return _as_file(self._store.head(key))._replace(key=key)
        return self._files.get(key)

    def place(self, key: str) -> str:
        return f"{self._url}/{key}".removesuffix("/")

    def keep_only(self, files: Collection[File], paths: Collection[str]) -> None:
        self._downloads.keep_only(files, paths)

    def _fetch(self, file: File, cancelled: threading.Event | None) -> LocalFile:
        path = self._downloads.fetch(file, cancelled)
        return LocalFile(path, stamp_of(path.stat()), self.place(file.key))

    def _list(self, folder: str) -> None:
        with self._explaining("list", folder):
            found = list(self._walk(folder))
        # An empty object with no suffix is how some tools mark a folder.
        for file in (each for each in found if each.size or each.error or PurePosixPath(each.key).suffix):
            self._files.setdefault(key := file.key, file)
            while key:
                key, _, name = key.rpartition("/")
                self._folders.setdefault(key, set()).add(name)
                self._files[key] = File(key, is_folder=True)

    def _walk(self, folder: str) -> Iterator[File]:
        """obstore fails a listing in which any key has an empty, `.` or `..` part. This goes round such keys."""
        from obstore.exceptions import InvalidPathError

        store, prefix = self._store, folder or None
        with suppress(InvalidPathError):
            yield from map(_as_file, store.list(prefix).collect())
            return
        with suppress(InvalidPathError):  # the key lies deeper
            level = store.list_with_delimiter(prefix)
            yield from map(_as_file, level["objects"])
            yield from (file for inner in level["common_prefixes"] for file in self._walk(inner))
            return
        try:  # `/` and `.` sort before every digit and letter
            yield from map(_as_file, store.list(prefix, offset=posixpath.join(folder, "0")).collect())
        except InvalidPathError as error:
            yield File(folder, error=f"remove the key that no file could have ({_cause(str(error))})")

    def _read_range(self, file: File, start: int, end: int) -> bytes:
        """It goes on from the last byte that came. obstore's own retries end 10 s after the request began."""
        from obstore.exceptions import PreconditionError

        data, fruitless = bytearray(), 0
        while (before := len(data)) < end - start:
            options: Any = {"range": (start + before, end)} | ({"if_match": file.stamp} if file.stamp else {})
            try:
                with self._explaining("download", file.key):
                    try:
                        for chunk in self._store.get(file.key, options=options).stream(min_chunk_size=0):
                            data += memoryview(chunk)
                    except (PreconditionError, FileNotFoundError):
                        raise Changed(f"{self.place(file.key)} changed while it was read") from None
                if len(data) != end - start:
                    raise SourceError(f"the store gave other bytes of {self.place(file.key)} than it lists")
            except SourceError:
                fruitless = fruitless + 1 if len(data) == before else 0
                if fruitless == TRIES_WITHOUT_PROGRESS or len(data) > end - start:
                    raise
        return bytes(data)

    @contextmanager
    def _explaining(self, verb: str, key: str) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            raise SourceError(f"can't {verb} {self.place(key)}: {_cause(str(error))}") from None


def _normal(key: str) -> str:
    return "" if (normal := posixpath.normpath(key)) == "." else normal


def _as_file(found: Any) -> File:
    return File(found["path"], found["e_tag"] or "", found["size"], int(found["last_modified"].timestamp()))


def _cause(message: str) -> str:
    """One line of obstore's message, which goes on with the store's XML and a dump of Rust's errors."""
    said = " ".join(re.split(r"Debug source|<\?xml", message)[0].split()).rstrip(":")
    said = re.sub(r"\?\S+", "", said)[:300]  # a query may hold a signature
    advice = next((advice for signs, advice in _ADVICE.items() if re.search(signs, message)), None)
    return f"{advice} ({said})" if advice else said
