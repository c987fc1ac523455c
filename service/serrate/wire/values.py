"""One feature's rules for single values: words, defaults, limits and ids out of range."""

import math
import sys
from collections import Counter
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np

from serrate.core.bounds import EXACT_UP_TO, Feature, IdColumn, id_columns, rounded, wrap
from serrate.core.rows import Array, Ints
from serrate.core.rules import FeatureRules, OutOfRange
from serrate.core.signature import SparseFeature
from serrate.errors import IdOutOfRange, InvalidRequest, RequestError
from serrate.wire.arrays import Values, as_array, as_float, as_integer, listed, taken
from serrate.wire.wording import shown
from serrate.wire.words import HASHES, word_of

FEW = 4  # values, which are quicker one by one than as an array
MANY = 4096  # values, among which it pays to look for repeats

Uses = Counter[tuple[str, str]]
"""How often each rule of each feature has acted."""


class ValueRules:
    def __init__(self, feature: Feature, rules: FeatureRules) -> None:
        self.feature, self.rules, self.columns = feature, rules, id_columns(feature, rules)
        self.is_float = feature.dtype in EXACT_UP_TO
        self.dtype = np.dtype(np.float64 if self.is_float else np.int64)
        """Holds what `convert` gives. An unsigned integer keeps its bits."""
        self.limits = -math.inf if rules.min is None else self.held(rules.min), math.inf
        if rules.max is not None:
            self.limits = self.limits[0], self.held(rules.max)
        finite = -sys.float_info.max, sys.float_info.max
        ends = [column.valid if column.ids or not self.is_float else finite for column in self.columns]
        within = [(max(least, self.limits[0]), min(most, self.limits[1])) for least, most in ends]
        self._plain_ends = np.array(within if feature.dtype != "uint64" else ends, self.dtype).T  # (2, columns)

    def held(self, number: float) -> float:
        """A number of the config file as a value would be held, so 0.1 is within `max = 0.1`."""
        return rounded(number, self.feature.dtype) if self.is_float else int(number)

    def convert_all(
        self, values: Values, places: Ints, uses: Uses, refuse: Callable[[int, RequestError], None]
    ) -> tuple[Array, Ints]:
        """`convert` for each value, and the positions of those that are dropped. `refuse` gets such a position too."""
        numbers, others = self._screened(values, places)
        if not len(others):
            return numbers, others
        sent, dropped = taken(values, others), np.zeros(len(others), np.bool_)
        firsts, kinds = self._distinct(sent, places[others])
        counts, failed = np.bincount(kinds).tolist(), {}
        converted, own = np.zeros(len(firsts), self.dtype), Uses()
        for kind, (value, place) in enumerate(
            zip(listed(taken(sent, firsts)), places[others[firsts]].tolist(), strict=True)
        ):
            try:
                number = self.convert(value, place, uses if counts[kind] == 1 else own)
                converted[kind], dropped[kind] = 0 if number is None else number, number is None
            except RequestError as error:
                refuse(int(others[firsts[kind]]), error)
                failed[kind] = error
            if own:
                uses.update({use: count * counts[kind] for use, count in own.items()})
                own.clear()
        for at in np.flatnonzero(np.isin(kinds, list(failed))).tolist() if failed else ():
            if at != firsts[kind := int(kinds[at])]:
                refuse(int(others[at]), copy(failed[kind]))
        numbers[others] = converted[kinds]
        return numbers, others[dropped[kinds]]

    def _distinct(self, values: Values, places: Ints) -> tuple[Ints, Ints]:
        """Where each distinct value first stands, in order, and which of those each value is.

        Rows that overlap, or a compressed array, can hold a few values a great many times, and each is converted once.
        """
        if len(values) < MANY:
            return np.arange(len(values)), np.arange(len(values))
        is_numbers = isinstance(values, np.ndarray) and values.dtype != object
        keys = np.asarray(values) if is_numbers else np.fromiter(map(id, values), np.int64, len(values))
        period = math.lcm(len(self.columns), len(self.rules.default or [0]))
        keys = np.unique(keys, return_inverse=True)[1] * period + places % period
        _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
        return np.sort(firsts), firsts.argsort().argsort()[kinds]

    def convert(self, value: Any, place: int, uses: Uses) -> float | None:
        """What the model gets for the value at that place in a flattened row. None where it is dropped."""
        rules, name, column = self.rules, self.feature.name, self.columns[place % len(self.columns)]
        if rules.default and _is_gap(value, default := rules.default[place % len(rules.default)]):
            uses[name, "default"] += 1
            return self._in_range(self.held(default), column, uses)
        if self.is_float:
            if not math.isfinite(number := rounded(sent := as_float(value), self.feature.dtype)):
                raise InvalidRequest(f"{sent} is not a finite {self.feature.dtype}")
            return self._in_range(self._within_limits(number), column, uses)
        is_boolean = self.feature.dtype == "bool" and isinstance(value, bool | np.bool_)
        word = int(value) if is_boolean else word_of(value, name, rules)
        if rules.hash:
            uses[name, "hash"] += 1
            return _signed(wrap(HASHES[rules.hash](str(word).encode()), column.hashes))
        if rules.vocabulary is None:
            integer = as_integer(word)
            self._within_limits(integer % 2**64 if self.feature.dtype == "uint64" else _signed(integer))
            return self._in_range(integer, column, uses)
        uses[name, "vocabulary"] += 1
        if (found := rules.vocabulary.find_in_any_form(word)) is not None:
            return self._in_range(found, column, uses)
        if rules.out_of_range is OutOfRange.REJECT or not (self._drops or self._holds(column, column.fallback)):
            raise IdOutOfRange(f"{shown(value)} is not in the vocabulary of {name!r}")
        uses[name, rules.out_of_range.value] += 1
        return None if self._drops else column.fallback

    @property
    def _drops(self) -> bool:
        return self.rules.out_of_range is OutOfRange.DROP

    def _screened(self, values: Values, places: Ints) -> tuple[Array, Ints]:
        """A shortcut: the values as numbers, and where those are that `convert` might change or refuse."""
        rules, dtype = self.rules, self.feature.dtype
        is_plain = not rules.takes_words and rules.vocabulary is None and dtype not in ("bfloat16", "uint64")
        if len(values) < FEW or not is_plain or (numbers := as_array(values, "iuf" if self.is_float else "iu")) is None:
            return np.zeros(len(values), self.dtype), np.arange(len(values))
        if self.is_float:
            with np.errstate(over="ignore", invalid="ignore"):
                numbers = numbers.astype(np.float64).astype(dtype)
        least, most = self._plain_ends[:, places % len(self.columns) if len(self.columns) > 1 else slice(1)]
        return numbers.astype(self.dtype), np.flatnonzero(~((least <= numbers) & (numbers <= most)))

    def _within_limits(self, number: float) -> float:
        if not self.limits[0] <= number <= self.limits[1]:
            limits = ("at least", self.rules.min), ("at most", self.rules.max)
            ends = " and ".join(f"{words} {end}" for words, end in limits if end is not None)
            raise InvalidRequest(f"feature {self.feature.name!r} must be {ends}; found {self._shown(number)}")
        return number

    def _in_range(self, number: float, column: IdColumn, uses: Uses) -> float | None:
        """An integer comes as it was sent, since its remainder is not that of the int64 with its bits."""
        policy = self.rules.out_of_range if column.ids else OutOfRange.REJECT
        held = number if self.is_float else _signed(int(number))
        if self._holds(column, held) and not (policy is OutOfRange.MODULO and held != number):
            return held
        if policy is not OutOfRange.REJECT:
            uses[self.feature.name, policy.value] += 1
        if policy is OutOfRange.DROP:
            return None
        if policy is OutOfRange.MODULO:
            held = self.held(wrap(int(number), column.cycle))
        elif policy is OutOfRange.FALLBACK and self._holds(column, column.fallback):
            held = self.held(column.fallback)
        if policy is OutOfRange.REJECT or not self._holds(column, held):
            raise self._out_of_range(held, column)
        return held

    def _holds(self, column: IdColumn, number: float) -> bool:
        """A float counts with its fraction cut off, as in the model's cast."""
        if self.is_float and (column.ids is None or math.isinf(number)):
            return column.ids is None
        return column.valid.min <= int(number) <= column.valid.max

    def _out_of_range(self, number: float, column: IdColumn) -> RequestError:
        if column.ids is None and not isinstance(self.feature, SparseFeature):
            return InvalidRequest(f"{number} does not fit in {self.feature.dtype}")
        at = next(at for at, each in enumerate(self.columns) if each is column)
        place = f"column {at} of " * (len(self.columns) > 1) + f"feature {self.feature.name!r}"
        # A hash from 2^63 up has turned negative by now, and its sender would not know it.
        unsigned = f" ({number % 2**64} unsigned)" if not self.is_float and number < -(2**32) else ""
        least, most = column.valid
        return IdOutOfRange(f"id {self._shown(number)}{unsigned} is outside {place}, which has ids {least} to {most}")

    def _shown(self, number: float) -> str:
        return str(np.float32(number) if self.is_float and self.feature.dtype != "float64" else number)


def _is_gap(value: object, default: float) -> bool:
    """NaN is a missing value too, but only where it is the default."""
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value) and math.isnan(default))


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
