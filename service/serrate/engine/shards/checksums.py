"""Checks an archive's entries against their CRC-32, where several processes have each read a part."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

_POLYNOMIAL = 0xEDB88320  # bits are reflected, so the top one is x to the power 0
_ONE_BYTE = 1 << 23  # x to the power 8


class ByteRange(NamedTuple):
    start: int  # in the file
    bytes: int
    checksum: int


def is_damaged(entry: ByteRange, read: Iterable[ByteRange]) -> bool:
    """It can tell only where the spans that were read cover the entry exactly."""
    end = entry.start + entry.bytes
    inside = sorted({span for span in read if entry.start <= span.start < end})
    if [*[span.start for span in inside], end] != list(accumulate((s.bytes for s in inside), initial=entry.start)):
        return False
    checksum = 0
    for span in inside:
        checksum = _shifted(checksum, span.bytes) ^ span.checksum
    return checksum != entry.checksum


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
