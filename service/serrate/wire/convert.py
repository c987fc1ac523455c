"""The feature rules that need a value as it was sent: words, the sign of a 64-bit id, and gaps."""

import hashlib
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from serrate.errors import IdOutOfRange, InvalidRequest
from serrate.rows import Array, Ints
from serrate.rules import NO_RULES, FeatureRules, OutOfRange, Rules
from serrate.signature import DenseFeature, SparseFeature
from serrate.wire.numbers import INT64, Locate, Numbers, pack_ids, to_dense, to_ids
from serrate.wire.wording import shown

UNKNOWN_WORD = -1  # outside every table, so the feature's policy deals with it


class Converter:
    """Turns one request's values into arrays. `admit_defaults` may refuse their number before they are made."""

    def __init__(self, rules: Rules, admit_defaults: Callable[[int], None]) -> None:
        self.rules, self._admit_defaults = rules, admit_defaults
        self.uses: Counter[tuple[str, str]] = Counter()
        self._defaults = 0

    def ids(self, sent: Numbers, feature: SparseFeature | DenseFeature, locate: Locate) -> Ints:
        rules = self.rules.get(feature.name, NO_RULES)
        if rules.takes_words:
            self.uses[feature.name, "hash" if rules.hash else "vocabulary"] += len(sent)
            return word_ids(sent.tolist() if isinstance(sent, np.ndarray) else sent, feature, rules, locate)
        ids = to_ids(sent, locate)
        if rules.out_of_range is OutOfRange.MODULO and feature.ids and (ids < 0).any():
            unsigned = sent > 0 if isinstance(sent, np.ndarray) else np.array([int(number) > 0 for number in sent])
            return congruent(ids, unsigned, feature.ids)
        return ids

    def dense(self, sent: Numbers, feature: DenseFeature, locate: Locate) -> Array:
        """Whole rows, flat, as `to_dense` gives them."""
        if feature.name not in self.rules:
            return to_dense(sent, feature, locate)
        if self.has_default(feature) and not isinstance(sent, np.ndarray):
            given = [position for position, number in enumerate(sent) if number is not None]
            if len(given) < len(sent):
                part = self.dense([sent[position] for position in given], feature, lambda i: locate(given[i]))
                return self.fill(feature, len(sent) // math.prod(feature.shape), np.array(given, INT64), part)
        return to_dense(self.ids(sent, feature, locate) if "int" in feature.dtype else sent, feature, locate)

    def has_default(self, feature: DenseFeature) -> bool:
        return self.rules.get(feature.name, NO_RULES).default is not None

    def fill(self, feature: DenseFeature, rows: int, positions: Ints, given: Array) -> Array:
        """`rows` rows, flat, which hold `given` at `positions` and the default everywhere else."""
        default = np.array(self.rules[feature.name].default, given.dtype)
        gaps = rows * len(default) - len(given)
        self._defaults += gaps
        self._admit_defaults(self._defaults)
        self.uses[feature.name, "default"] += gaps
        values = np.tile(default, rows)
        values[positions] = given
        return values


def congruent(ids: Ints, unsigned: Array, size: int) -> Ints:
    """An id from 2^63 up reads as a negative int64, whose remainder is another one.

    Where `unsigned` marks such an id, this gives a negative number with the remainder that was sent.
    """
    remainders = (ids.view(np.uint64) % np.uint64(size)).view(INT64)
    return np.where(unsigned & (ids < 0), remainders - size, ids)


def word_ids(words: Sequence[Any], feature: SparseFeature | DenseFeature, rules: FeatureRules, locate: Locate) -> Ints:
    for position, word in enumerate(words):
        # A number could mean an id or its digits as a word, and those are different rows of the table.
        if not isinstance(word, str):
            raise InvalidRequest(f"feature {feature.name!r} takes strings; found {shown(word)}", locate(position))
    if rules.vocabulary is None:
        return np.frombuffer(pack_ids([hash_of(word) % (feature.ids or 2**64) for word in words]), INT64)
    ids = [look_up(word, rules.vocabulary) for word in words]
    if rules.out_of_range is OutOfRange.REJECT and UNKNOWN_WORD in ids:
        first = ids.index(UNKNOWN_WORD)
        raise IdOutOfRange(f"{shown(words[first])} is not in the vocabulary of {feature.name!r}", locate(first))
    return np.array(ids, INT64)


def look_up(word: str, vocabulary: Mapping[str, int]) -> int:
    """An exact match comes first. But systems differ in how they encode an accent, and a reader can't see it."""
    if word in vocabulary or word.isascii():
        return vocabulary.get(word, UNKNOWN_WORD)
    composed, decomposed = unicodedata.normalize("NFC", word), unicodedata.normalize("NFD", word)
    return vocabulary.get(composed, vocabulary.get(decomposed, UNKNOWN_WORD))


def hash_of(word: str) -> int:
    """Trained tables depend on it, so it must never change."""
    return int.from_bytes(hashlib.sha256(word.encode(errors="surrogatepass")).digest()[:8], "big")
