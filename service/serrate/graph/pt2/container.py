"""The zip file that an archive is. It needs no torch, so the cache can be searched while torch is being imported."""

import copy
import hashlib
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

from serrate.core.digests import digest
from serrate.errors import LoadError

OWN_FOLDER = "serrate/"  # of `members.py`
_WEIGHTS = "data/weights/", "data/constants/"
REDO = "write it with serrate.export, or with torch.export.export and torch.export.save"


class Identities(NamedTuple):
    identity: str
    """Differs wherever the contents may."""
    fingerprint: str
    """Also the same for a copy on another host, where the archive has checksums."""


@contextmanager
def open_zip(path: Path) -> Iterator[tuple[BinaryIO, zipfile.ZipFile]]:
    try:
        with path.open("rb") as file, _unzip(file) as zipped:
            yield file, zipped
    except (zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise LoadError(f"it is damaged ({error}): copy it again") from None
    except OSError as error:
        raise LoadError(f"it can't be read: {error.strerror or error}") from None


def identify(file: BinaryIO, zipped: zipfile.ZipFile) -> Identities:
    stat = os.fstat(file.fileno())
    contents: list[object] = [stat.st_size, *((entry.CRC, entry.file_size) for entry in zipped.infolist())]
    if not has_checksums(zipped):
        contents += [stat.st_mtime_ns, stat.st_dev, stat.st_ino, stat.st_ctime_ns]
    fingerprint = hashlib.sha256(repr(contents).encode()).hexdigest()
    return Identities(f"{fingerprint} {stat.st_mtime_ns}", fingerprint)


def content_digest(zipped: zipfile.ZipFile, prefix: str | tuple[str, ...] = "") -> str:
    """Of the entries whose names start so. It does not depend on the file's name, place or time."""
    entries = {entry.filename.partition("/")[2]: entry for entry in zipped.infolist()}
    checksum = attrgetter("CRC") if has_checksums(zipped) else partial(_checksum, zipped)
    return digest(
        sorted((name, checksum(own), own.file_size) for name, own in entries.items() if name.startswith(prefix))
    )


def weights_digest(zipped: zipfile.ZipFile) -> str:
    """What a delta names."""
    return content_digest(zipped, _WEIGHTS)


def _checksum(zipped: zipfile.ZipFile, entry: zipfile.ZipInfo) -> int:
    checksum, unchecked = 0, copy.copy(entry)
    del unchecked.CRC  # zipfile then checks none
    with zipped.open(unchecked) as file:
        while chunk := file.read(4 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def has_checksums(zipped: zipfile.ZipFile) -> bool:
    """torch can be told not to compute them for its entries."""
    return any(entry.CRC for entry in zipped.infolist() if not entry.filename.partition("/")[2].startswith(OWN_FOLDER))


def _unzip(file: BinaryIO) -> zipfile.ZipFile:
    start = file.read(2)
    with suppress(zipfile.BadZipFile):
        zipped = zipfile.ZipFile(file)
        # The sample inputs are a zip too. In a truncated archive it is theirs that is found, and it starts late.
        if any(entry.header_offset == 0 for entry in zipped.infolist()):
            return zipped
    if start == b"PK" or not start:
        raise LoadError("it is cut short: copy it again, or wait for the copy to finish")
    if start[0] == 0x80:
        raise LoadError(f"it is a pickle, which could run code: load it into your model and {REDO}")
    raise LoadError(f"it is not a torch.export archive: {REDO}")
