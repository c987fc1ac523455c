"""From a word to a number: hashes and vocabularies. `service/native/words.h` must give the same."""

import hashlib
import unicodedata
from collections.abc import Callable

import mmh3
from xxhash import xxh64_intdigest

from serrate.core.bounds import Feature, bounds_of, dtype_range, from_zero
from serrate.core.rules import Hash
from serrate.core.signature import IdRange
from serrate.core.vocabulary import Vocabulary, Word

UNKNOWN_WORD = -(2**63)  # a policy takes it for out of range, whatever the range

HASHES: dict[Hash, Callable[[bytes], int]] = {
    "sha256": lambda data: int.from_bytes(hashlib.sha256(data).digest()[:8], "big"),
    "murmur3": lambda data: abs(mmh3.hash(data)),
    "murmur3_unsigned": lambda data: mmh3.hash(data, signed=False),
    "xxh64": xxh64_intdigest,
}
"""Trained tables depend on them, so they must never change."""


def hash_ranges(feature: Feature) -> list[IdRange]:
    """Where a hash lands, for each column until they repeat."""
    unbounded = IdRange(0, 2**64 - 1) if feature.dtype == "int64" else dtype_range(feature.dtype)
    return [from_zero(ids or unbounded) for ids in bounds_of(feature).ranges]


def look_up(word: Word, vocabulary: Vocabulary) -> int:
    """An exact match comes first. But systems differ in how they encode an accent, and a reader can't see it."""
    found = vocabulary.find(word)
    if found is None and isinstance(word, str) and not word.isascii():
        found = vocabulary.find(unicodedata.normalize("NFC", word))
        if found is None:
            found = vocabulary.find(unicodedata.normalize("NFD", word))
    return UNKNOWN_WORD if found is None else found
