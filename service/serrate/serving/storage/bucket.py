"""The objects under a URL in S3, Google Cloud Storage or Azure. All use of obstore is here."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from pathlib import PurePosixPath
from typing import NamedTuple

from serrate.errors import ConfigError, LoadError

SCHEMES = ("s3", "gs", "az")

_ENDPOINT_VARIABLE = re.compile(r"(AWS|GOOGLE|AZURE)_(\w*_)?(ENDPOINT(_URL\w*)?|BASE_URL|ACCOUNT_NAME)")
_ADVICE = {
    "NoSuchBucket|ContainerNotFound": "there is no such bucket",
    "InvalidAccessKeyId|SignatureDoesNotMatch|AuthenticationFailed|ExpiredToken": "the store refuses the credentials",
    "AccessDenied|AuthorizationPermissionMismatch|403 Forbidden": "these credentials may not list and read it",
    "redirect without LOCATION": "the bucket is in another region; set AWS_REGION",
    r"169\.254\.169\.254|metadata\.google\.internal": "there are no credentials in the environment, nor from the host",
    "ConnectionRefused|TimedOut|dns error": "the store does not answer",
}


class StoreError(LoadError):
    """The store did not give what it was asked for."""


class Object(NamedTuple):
    key: str
    """Relative to the repository, and safe to use as a path."""
    size: int
    etag: str | None

    @property
    def digest(self) -> str:
        """Changes whenever its contents do."""
        return hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:32]


class Bucket:
    """Credentials, region and endpoint come from the environment. Nothing is asked of the store until it is listed."""

    def __init__(self, url: str) -> None:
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
        """Its key, where the URL names a lone archive."""
        self.url, self.folder_name = "/".join([f"{scheme}:/", name, *folders]), [name, *folders][-1]
        endpoint = sorted(pair for pair in os.environ.items() if _ENDPOINT_VARIABLE.fullmatch(pair[0]))
        self.identity = hashlib.sha256(repr((self.url, self.archive, endpoint)).encode()).hexdigest()[:16]
        """The same URL at another endpoint is another repository."""
        with self._explaining("use", self.url):
            self._store = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}[scheme](
                name,
                prefix="/".join(folders) or None,
                # A download may take as long as it keeps moving. The next poll is the real retry.
                client_options={"connect_timeout": "5s", "read_timeout": "20s", "timeout": "24h", "allow_http": True},
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)},
            )

    def list(self) -> dict[str, Object]:
        """By key, without hidden files and the empty objects that some tools leave to stand for folders."""
        with self._explaining("list", self.url):
            found = [Object(each["path"], each["size"], each["e_tag"]) for page in self._store.list() for each in page]
        return as_files(found)

    def read(self, wanted: Object) -> Iterator[memoryview]:
        """Its bytes, in chunks. Raises `StoreError` rather than give those of a later upload."""
        with self._explaining("download", f"{self.url}/{wanted.key}"):
            for chunk in self._store.get(wanted.key, options={"if_match": wanted.etag}):
                yield memoryview(chunk)

    @contextmanager
    def _explaining(self, verb: str, url: str) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            raise StoreError(f"can't {verb} {url}: {_cause(str(error))}") from None


def as_files(objects: list[Object]) -> dict[str, Object]:
    """Those that can lie side by side in a folder. No part of their keys is empty or starts with a dot."""
    plain = [o for o in objects if o.key.isprintable() and all(part[:1] not in "." for part in o.key.split("/"))]
    plain = [each for each in plain if each.size or PurePosixPath(each.key).suffix]
    folders = {each.key[: slash.start()] for each in plain for slash in re.finditer("/", each.key)}
    return {each.key: each for each in plain if each.key not in folders}


def _cause(message: str) -> str:
    """One line of obstore's message, which goes on with the store's XML and a dump of Rust's errors."""
    said = " ".join(re.split(r"Debug source|<\?xml", message)[0].split()).rstrip(":")
    said = re.sub(r"\?\S+", "", said)[:300]  # a query may hold a signature
    advice = next((advice for signs, advice in _ADVICE.items() if re.search(signs, message)), None)
    return f"{advice} ({said})" if advice else said
