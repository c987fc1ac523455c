"""The feature rules that need a value as it was sent: words, the sign of a 64-bit id, limits, and gaps."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from serrate.core.bounds import UINT64, Bounds, Feature, bounds_of, wrap, wrap_all
from serrate.core.rows import Array, Ints
from serrate.core.rules import NO_RULES, FeatureRules, Hash, OutOfRange, Rules
from serrate.core.signature import DenseFeature
from serrate.core.vocabulary import Vocabulary, Word, hex_bits_of, key_of
from serrate.errors import IdOutOfRange, InvalidRequest
from serrate.wire.numbers import INT64, Locate, Numbers, pack_ids, to_dense, to_ids
from serrate.wire.wording import shown
from serrate.wire.words import HASHES, UNKNOWN_WORD, hash_ranges, look_up


class Converter:
    """Turns one request's values into arrays. `admit_defaults` may refuse their number before they are made."""

    def __init__(self, rules: Rules, admit_defaults: Callable[[int], None]) -> None:
        self.rules, self._admit_defaults = rules, admit_defaults
        self.uses: Counter[tuple[str, str]] = Counter()
        self._defaults = 0

    @property
    def is_plain(self) -> bool:
        """Whether it reads the ids of all features alike."""
        return not self.rules

    def ids(self, sent: Numbers, feature: Feature, locate: Locate, positions: Ints | None = None) -> Ints:
        """`positions` are those of a dense feature's values in its flattened rows, where some are left out."""
        rules = self.rules.get(feature.name, NO_RULES)
        if rules.hash:
            self.uses[feature.name, "hash"] += len(sent)
            places = range(len(sent)) if positions is None else positions.tolist()
            return hashed(checked_words(sent, feature, locate), rules.hash, feature, places)
        if rules.vocabulary is not None:
            self.uses[feature.name, "vocabulary"] += len(sent)
            return word_ids(sent, feature, rules.vocabulary, rules, locate)
        sent = from_hex(sent, feature, locate) if rules.base == 16 else sent
        return plain_ids(sent, feature, rules, locate, positions)

    def dense(self, sent: Numbers, feature: DenseFeature, locate: Locate, positions: Ints | None = None) -> Array:
        """Whole rows, flat, as `to_dense` gives them, or else the values at `positions` in such rows."""
        rules = self.rules.get(feature.name)
        if rules is None:
            return to_dense(sent, feature, locate)
        if rules.default is not None and (rules.takes_nan or not isinstance(sent, np.ndarray)):
            given = not_missing(sent, rules, positions)
            if len(given) < len(sent):
                positions = np.arange(len(sent)) if positions is None else positions
                numbers = sent[given] if isinstance(sent, np.ndarray) else [sent[at] for at in given]
                part = self.dense(numbers, feature, lambda i: locate(int(given[i])), positions[given])
                self.admit(feature, "default", len(sent) - len(given))
                values: Array = np.array(rules.default, part.dtype)[positions % len(rules.default)]
                values[given] = part
                return values
        if "int" in feature.dtype:
            sent = self.ids(sent, feature, locate, positions)
            if rules.vocabulary is not None:
                return sent  # an unknown word fits no dtype, so it stays int64 until the policy has replaced it
        return within_limits(to_dense(sent, feature, locate), feature, rules, locate)

    def has_default(self, feature: DenseFeature) -> bool:
        return self.rules.get(feature.name, NO_RULES).default is not None

    def fill(self, feature: DenseFeature, rows: int, positions: Ints, given: Array) -> Array:
        """`rows` rows, flat, which hold `given` at `positions` and the default everywhere else."""
        default = np.array(self.rules[feature.name].default, given.dtype)
        self.admit(feature, "default", rows * len(default) - len(given))
        values = np.tile(default, rows)
        values[positions] = given
        return values

    def admit(self, feature: DenseFeature, rule: str, values: int) -> None:
        """Call before a rule makes values that were not sent."""
        self._defaults += values
        self._admit_defaults(self._defaults)
        self.uses[feature.name, rule] += values


def plain_ids(
    sent: Numbers, feature: Feature, rules: FeatureRules, locate: Locate, positions: Ints | None = None
) -> Ints:
    ids = to_ids(sent, locate)
    if rules.out_of_range is OutOfRange.MODULO and np.count_nonzero(negative := ids < 0):
        positive = sent > 0 if isinstance(sent, np.ndarray) else np.array([int(number) > 0 for number in sent])
        if np.count_nonzero(unsigned := positive & negative):
            return congruent(ids, unsigned, bounds_of(feature), positions)
    return ids


def not_missing(sent: Numbers, rules: FeatureRules, positions: Ints | None) -> Ints:
    """Where the values are that need no default. NaN is missing too, but only where it is the default."""
    if isinstance(sent, np.ndarray):
        missing = np.zeros(len(sent), np.bool_)
    else:
        missing = np.array([number is None for number in sent], np.bool_)
    if rules.default and rules.takes_nan:
        nans = np.isnan(sent) if isinstance(sent, np.ndarray) else np.array(list(map(is_nan, sent)), np.bool_)
        columns = (np.arange(len(sent)) if positions is None else positions) % len(rules.default)
        missing |= nans & np.isnan(np.array(rules.default, np.float64))[columns]
    return np.flatnonzero(~missing)


def is_nan(value: object) -> bool:
    return isinstance(value, float | np.floating) and math.isnan(value)


def within_limits(values: Array, feature: DenseFeature, rules: FeatureRules, locate: Locate) -> Array:
    """A float limit is rounded as the values were, so 0.1 is within `max = 0.1`."""
    if rules.min is None and rules.max is None:
        return values
    inside = np.ones(len(values), np.bool_) if rules.min is None else values >= rules.min
    if rules.max is not None:
        inside &= values <= rules.max
    if np.count_nonzero(inside) == len(inside):
        return values
    first = int(inside.argmin())
    ends = [f"{words} {end}" for words, end in (("at least", rules.min), ("at most", rules.max)) if end is not None]
    message = f"feature {feature.name!r} must be {' and '.join(ends)}; found {values[first]!s}"
    raise InvalidRequest(message, locate(first))


def congruent(ids: Ints, unsigned: Array, bounds: Bounds, positions: Ints | None) -> Ints:
    """An id from 2^63 up reads as a negative int64, whose remainder is another one, and which may be in range.

    Where `unsigned` marks such an id, this gives a number just outside its range, with the remainder that was sent.
    """
    floors, sizes, steps = bounds.floors_if_any, bounds.sizes, bounds.steps_out
    if sizes.ndim:
        columns = (np.arange(len(ids)) if positions is None else positions) % len(sizes)
        floors, sizes, steps = bounds.floors[columns], sizes[columns], steps[columns]
        unsigned = unsigned & bounds.is_id[columns]
    inside = (ids.view(UINT64) % sizes.view(UINT64)).view(INT64)
    if floors is not None:
        inside = wrap_all(inside, floors, sizes)
    return np.where(unsigned, inside + steps, ids)


def checked_words(sent: Numbers, feature: Feature, locate: Locate) -> Sequence[str]:
    words = sent.tolist() if isinstance(sent, np.ndarray) else sent
    for position, word in enumerate(words):
        # A number could mean an id or its digits as a word, and those are different rows of the table.
        if not isinstance(word, str):
            raise InvalidRequest(f"feature {feature.name!r} takes strings; found {shown(word)}", locate(position))
    return words


def from_hex(sent: Numbers, feature: Feature, locate: Locate) -> list[int]:
    numbers = []
    for position, word in enumerate(checked_words(sent, feature, locate)):
        if (number := hex_bits_of(word)) is None:
            hint = "" if word else "; send null for a missing value"
            message = f"feature {feature.name!r} takes 1 to 16 hexadecimal digits; found {shown(word)}{hint}"
            raise InvalidRequest(message, locate(position))
        numbers.append(number)
    return numbers


def hashed(words: Sequence[str], name: Hash, feature: Feature, positions: Sequence[int]) -> Ints:
    ranges, hashes = hash_ranges(feature), map(HASHES[name], map(key_of, words))
    ids = [wrap(number, ranges[at % len(ranges)]) % 2**64 for number, at in zip(hashes, positions, strict=True)]
    return np.frombuffer(pack_ids(ids), INT64)


def words_of(sent: Numbers, feature: Feature, base: int | None, locate: Locate) -> Sequence[Word]:
    """As a vocabulary with that `base` holds them."""
    if base is None:
        return checked_words(sent, feature, locate)
    words: Sequence[Word] = from_hex(sent, feature, locate) if base == 16 else to_ids(sent, locate).tolist()
    return words


def word_ids(sent: Numbers, feature: Feature, vocabulary: Vocabulary, rules: FeatureRules, locate: Locate) -> Ints:
    ids = [look_up(word, vocabulary) for word in words_of(sent, feature, rules.base, locate)]
    if rules.out_of_range is OutOfRange.REJECT and UNKNOWN_WORD in ids:
        first = ids.index(UNKNOWN_WORD)
        word = sent[first].item() if isinstance(sent[first], np.generic) else sent[first]
        raise IdOutOfRange(f"{shown(word)} is not in the vocabulary of {feature.name!r}", locate(first))
    return np.array(ids, INT64)
