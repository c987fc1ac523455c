"""From a word to a number: hashes and vocabularies. `service/native/values.h` must give the same."""

import hashlib
import re
from collections.abc import Callable

import mmh3
from xxhash import xxh64_intdigest

from serrate.core.rules import FeatureRules, Hash
from serrate.core.vocabulary import Word, hex_bits_of
from serrate.errors import InvalidRequest
from serrate.wire.arrays import as_integer
from serrate.wire.wording import shown

SURROGATE = re.compile("[\ud800-\udfff]")  # a string that holds one has no UTF-8

HASHES: dict[Hash, Callable[[bytes], int]] = {
    "sha256": lambda data: int.from_bytes(hashlib.sha256(data).digest()[:8], "big"),
    "murmur3": lambda data: abs(mmh3.hash(data)),
    "murmur3_unsigned": lambda data: mmh3.hash(data, signed=False),
    "xxh64": xxh64_intdigest,
}
"""Trained tables depend on them, so they must never change."""


def word_of(value: object, name: str, rules: FeatureRules, path: str | None = None) -> Word:
    """A value of that feature as a vocabulary or a table of items holds it: a string, or else an integer."""
    if not rules.takes_words:
        return as_integer(value, path)
    if not isinstance(value, str):  # a number could mean an id or its digits as a word, and those are different rows
        raise InvalidRequest(f"feature {name!r} takes strings; found {shown(value)}", path)
    if not value.isascii() and SURROGATE.search(value):
        raise InvalidRequest(f"{shown(value)} has half of a surrogate pair, so it is no Unicode text", path)
    if rules.base != 16:
        return value
    if (number := hex_bits_of(value)) is None:
        hint = "" if value else "; send null for a missing value"
        raise InvalidRequest(f"feature {name!r} takes 1 to 16 hexadecimal digits; found {shown(value)}{hint}", path)
    return number
