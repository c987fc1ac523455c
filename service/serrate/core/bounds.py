"""The ids that a feature takes, column by column. Lookups check nothing, so every id must pass through here."""

import math
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from serrate.core.rows import Array
from serrate.core.rules import FeatureRules
from serrate.core.signature import DenseFeature, IdRange, SparseFeature

Feature: TypeAlias = SparseFeature | DenseFeature

INT64, UINT64 = np.dtype(np.int64), np.dtype(np.uint64)
ANY_ID = IdRange(-(2**63), 2**63 - 1)
EXACT_UP_TO = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": 2**53}
"""Past this, a float dtype skips whole numbers."""


def ranges_of(feature: Feature) -> tuple[IdRange | None, ...]:
    """A range for each column, or None where it has none. A sparse feature is one column."""
    if isinstance(feature, DenseFeature):
        return feature.ranges or (None,) * math.prod(feature.shape)
    return (None if feature.ids is None else IdRange(feature.min_id, feature.ids - 1),)


@lru_cache
def dtype_range(dtype: str) -> IdRange:
    """The ids that fit in a dtype. Those of floats end where a float64 can no longer be compared with a bound."""
    if dtype in EXACT_UP_TO:
        return IdRange(-(2**53), 2**53)
    return IdRange(0, 1) if dtype == "bool" else IdRange(np.iinfo(dtype).min, np.iinfo(dtype).max)


def overlap(a: IdRange | None, b: IdRange) -> IdRange:
    """Its `min` is above its `max` where the two share no id."""
    return b if a is None else IdRange(max(a.min, b.min), min(a.max, b.max))


def id_range(feature: SparseFeature) -> IdRange:
    """The ids that are both in the feature's range and in its dtype."""
    return overlap(ranges_of(feature)[0], dtype_range(feature.dtype))


def max_length(feature: SparseFeature) -> int | None:
    """The most ids in a row. A feature whose range is empty can have none."""
    ids = id_range(feature)
    return feature.max_length if ids.min <= ids.max else 0


def from_zero(ids: IdRange) -> IdRange:
    """Where repaired, hashed and made-up ids land: the part of a range from 0 up, or all of it if there is none."""
    return IdRange(max(ids.min, 0), ids.max) if ids.max >= 0 else ids


def exact_range(ids: IdRange | None, dtype: str) -> IdRange:
    """The part of a range in which `dtype` holds every id exactly."""
    limit = EXACT_UP_TO.get(dtype)
    return overlap(ids, dtype_range(dtype) if limit is None else IdRange(-limit, limit))


def wrap(value: int, ids: IdRange) -> int:
    """The id in the range that leaves the same remainder by the range's size."""
    return ids.min + (value - ids.min) % max(1, ids.max - ids.min + 1)


def wrap_all(values: Array, floors: Array | None, sizes: Array) -> Array:
    """`wrap`, where each range has `sizes` ids from `floors` on. None stands for floors of 0."""
    remainders: Array = values % sizes
    return remainders if floors is None else (remainders - floors) % sizes + floors


class Bounds:
    """One feature's ranges as arrays. Each is (columns,), or has no dimension where all columns are alike."""

    def __init__(self, feature: Feature) -> None:
        self.feature = feature
        self.ranges = ranges_of(feature)[: feature.period if isinstance(feature, DenseFeature) else 1]
        self.is_float, self._alike = feature.dtype in EXACT_UP_TO, len(set(self.ranges)) <= 1
        ranges, held = (self.ranges[:1] or (None,)) if self._alike else self.ranges, dtype_range(feature.dtype)
        plain = ANY_ID if feature.dtype == "uint64" else held
        valid = [overlap(overlap(ids, held), ANY_ID) if ids else plain for ids in ranges]
        # A remainder is by the table's size, even where the dtype can't reach all of the table.
        cycles = [from_zero(overlap(ids, ANY_ID)) for ids in ranges]
        self.is_id = self._array([ids is not None for ids in ranges], np.bool_)
        self.mins, self.maxs = self._array([ids.min for ids in valid]), self._array([ids.max for ids in valid])
        self.floors = self._array([ids.min for ids in cycles])
        self.sizes = self._array([min(max(1, ids.max - ids.min + 1), ANY_ID.max) for ids in cycles])
        self.floors_if_any = self.floors if self.floors.any() else None
        self.steps_out = np.where(self._array([ids.max < 2**62 for ids in cycles], np.bool_), self.sizes, -self.sizes)
        """Added to a repaired id, it gives an int64 out of range with the same remainder."""
        if self.is_float:
            self.mins, self.maxs = np.where(self.is_id, self.mins, -np.inf), np.where(self.is_id, self.maxs, np.inf)
        # Read as unsigned, a negative id is a huge one, so a range from 0 takes one comparison.
        unsigned = "int" in feature.dtype and not self.mins.any() and (self.maxs >= 0).all()
        self._unsigned_maxs = self.maxs.astype(UINT64) if unsigned else None

    def ids_in(self, values: Array) -> Array:
        """Whole rows, flat, as the model's lookups read them, in a shape that lines up with this object's arrays."""
        ids = values if self._alike else values.reshape(-1, len(self.ranges))
        return np.trunc(self.rounded(ids)) if self.is_float else ids

    def outside(self, ids: Array) -> Array:
        """Which of `ids_in` are outside their column's range, or do not fit an integer dtype. Integers are int64."""
        if self._unsigned_maxs is not None:
            return ids.view(UINT64) > self._unsigned_maxs
        return (ids < self.mins) | (ids > self.maxs)

    def rounded(self, values: Array) -> Array:
        """A bfloat16 travels as a float32, and rounding it may carry it over the end of its range."""
        if self.feature.dtype != "bfloat16":
            return values
        bits = values.view(np.uint32)
        nearest: Array = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000  # ties go to even
        return nearest.view(np.float32)

    def _array(self, values: list[Any], dtype: Any = INT64) -> Array:
        return np.array(values[0] if self._alike else values, dtype)


bounds_of = lru_cache(maxsize=4096)(Bounds)


def longest(feature: DenseFeature, rules: FeatureRules) -> int | None:
    """The most items that a list keeps."""
    limits = rules.max_length, feature.width.max if feature.width else feature.shape[0]
    return min((limit for limit in limits if limit is not None), default=None)
