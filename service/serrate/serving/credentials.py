"""The keys and the TLS certificate, and how they follow their files.

The supervisor alone reads the files, and sends its children what it found. So all agree, and a child that starts while
a file is broken still gets the last good one.
"""

import logging
import os
import ssl
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from serrate.core.settings import Settings
from serrate.errors import ConfigError
from serrate.serving.keys import Keys, read_keys

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Certificate:
    """As PEM. Where one file holds both, so does each of these."""

    chain: bytes
    private_key: bytes = field(repr=False)


class Credentials(NamedTuple):
    keys: Keys
    certificate: Certificate | None


def read_credentials(settings: Settings) -> Credentials:
    return Credentials(read_keys(settings), _read_certificate(settings))


@lru_cache(maxsize=2)
def tls_context(certificate: Certificate) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with _as_file(certificate.chain) as chain, _as_file(certificate.private_key) as key:
        context.load_cert_chain(chain, key, password="")  # never prompt for one
    return context


class CredentialFiles:
    def __init__(self, settings: Settings) -> None:
        """Raises `ConfigError` if one is wrong from the start."""
        keys, certificate = read_credentials(settings)
        self._keys = _Followed("API keys", keys, partial(read_keys, settings, again=True), settings.api_keys_file)
        self._certificate = _Followed(
            "TLS certificate", certificate, partial(_read_certificate, settings), settings.tls_cert, settings.tls_key
        )

    @property
    def current(self) -> Credentials:
        return Credentials(self._keys.value, self._certificate.value)

    def refresh(self) -> bool:
        """Read them again. True if `current` has changed."""
        return self._keys.refresh() | self._certificate.refresh()


class _Followed(Generic[T]):
    """The last good value of some files. A change counts once it has been read twice, and so is not half written."""

    def __init__(self, what: str, value: T, read: Callable[[], T], *paths: Path | None) -> None:
        self._what, self.value, self._read = what, value, read
        self._can_change = any(paths) and all(path.is_file() for path in paths if path)  # a pipe can be read only once
        self._last: T | str = value  # a string says why there is no value
        self._settled: T | str = value

    def refresh(self) -> bool:
        if not self._can_change:
            return False
        before = self._last
        try:
            self._last = self._read()
        except ConfigError as error:
            self._last = str(error)
        if self._last != before or self._last == self._settled:
            return False
        self._settled = found = self._last
        if isinstance(found, str):
            log.error("keeping the old %s: %s", self._what, found)
            return False
        log.info("reloaded the %s", self._what)
        self.value = found
        return True


def _read_certificate(settings: Settings) -> Certificate | None:
    if settings.tls_cert is None:
        return None
    try:
        chain = Path(settings.tls_cert).read_bytes()
        certificate = Certificate(chain, Path(settings.tls_key).read_bytes() if settings.tls_key else chain)
        tls_context(certificate)
    except OSError as error:
        files = " and ".join(str(file) for file in (settings.tls_cert, settings.tls_key) if file)
        raise ConfigError(
            f"can't use {files} for TLS ({error}); give a PEM certificate and its unencrypted key"
        ) from None
    return certificate


@contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """Python's `ssl` reads only paths. On Linux, this one is in memory."""
    with os.fdopen(os.memfd_create("pem"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"
