"""Checks an archive's entries against their CRC-32, where several processes have each read a part."""

import zlib
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

_POLYNOMIAL = 0xEDB88320  # bits are reflected, so the top one is x to the power 0
_ONE_BYTE = 1 << 23  # x to the power 8
_READ_BYTES = 4 << 20


class ByteRange(NamedTuple):
    start: int  # in the file
    bytes: int
    checksum: int


def is_damaged(archive: Path, entry: ByteRange, read: Iterable[ByteRange]) -> bool:
    """Where the spans that were read do not cover the entry exactly, as with slices of a tensor, it is read here."""
    end = entry.start + entry.bytes
    inside = sorted({span for span in read if entry.start <= span.start < end})
    if [*[span.start for span in inside], end] != list(accumulate((s.bytes for s in inside), initial=entry.start)):
        return any(_checksum_of(archive, span) != span.checksum for span in (entry, *inside))
    checksum = 0
    for span in inside:
        checksum = _shifted(checksum, span.bytes) ^ span.checksum
    return checksum != entry.checksum


def _checksum_of(archive: Path, span: ByteRange) -> int:
    checksum = 0
    with archive.open("rb") as file:
        file.seek(span.start)
        for done in range(0, span.bytes, _READ_BYTES):
            checksum = zlib.crc32(file.read(min(_READ_BYTES, span.bytes - done)), checksum)
    return checksum


def _shifted(checksum: int, count: int) -> int:
    """What a checksum adds to that of `count` bytes after it. Python's zlib lacks `crc32_combine`."""
    power = _ONE_BYTE
    while count and checksum:
        if count & 1:
            checksum = _times(checksum, power)
        power, count = _times(power, power), count >> 1
    return checksum


def _times(a: int, b: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        if a >> bit & 1:
            product ^= b
        b = (b >> 1) ^ (_POLYNOMIAL if b & 1 else 0)
    return product
