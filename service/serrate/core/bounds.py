"""The ids that a feature takes, column by column. Lookups check nothing, so every id must pass through here."""

import math
import struct
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from serrate.core.rules import FeatureRules
from serrate.core.signature import DenseFeature, IdRange, SparseFeature

Feature: TypeAlias = SparseFeature | DenseFeature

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


class IdColumn(NamedTuple):
    """What one value of a flattened row may be."""

    ids: IdRange | None
    """None for a plain number."""
    valid: IdRange
    cycle: IdRange
    """Where a remainder lands. It is by the table's size, even where the dtype can't reach all of the table."""
    hashes: IdRange
    fallback: int


def id_columns(feature: Feature, rules: FeatureRules) -> list[IdColumn]:
    """One for each value of a flattened row, until they repeat."""
    ranges = ranges_of(feature)[: feature.period if isinstance(feature, DenseFeature) else 1]
    held = dtype_range(feature.dtype)

    def column(ids: IdRange | None) -> IdColumn:
        valid = ANY_ID if ids is None and feature.dtype == "uint64" else overlap(overlap(ids, held), ANY_ID)
        least, most = from_zero(overlap(ids, ANY_ID))
        hashes = from_zero(ids or (IdRange(0, 2**64 - 1) if feature.dtype == "int64" else held))
        fallback = least if rules.fallback_id is None else rules.fallback_id
        return IdColumn(ids, valid, IdRange(least, min(most, least + ANY_ID.max - 1)), hashes, fallback)

    return list(map(column, ranges if len(set(ranges)) > 1 else ranges[:1] or [None]))


def rounded(number: float, dtype: str) -> float:
    """To the nearest value of a float dtype, or to infinity."""
    if dtype == "float64":
        return float(number)
    form = "e" if dtype == "float16" else "f"
    try:
        data = struct.pack(f"<{form}", float(number))
    except OverflowError:
        return math.copysign(math.inf, number)
    if dtype == "bfloat16" and not math.isnan(number):
        bits = int.from_bytes(data, "little")
        data = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).to_bytes(4, "little")  # ties go to even
    return float(struct.unpack(f"<{form}", data)[0])


def longest(feature: DenseFeature, rules: FeatureRules) -> int | None:
    """The most items that a list keeps."""
    limits = rules.max_length, feature.width.max if feature.width else feature.shape[0]
    return min((limit for limit in limits if limit is not None), default=None)
