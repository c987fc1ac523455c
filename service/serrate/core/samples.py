"""Made-up rows that a signature admits. They check passes and back ends and warm them up, and decide nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from serrate.core.dense import DenseBlocks
from serrate.core.rows import Array, Ints, Rows, join, with_lengths
from serrate.core.signature import DenseFeature, Signature

_STRETCH = 300  # ids
_PLAIN_IDS = 1000
_WIDER = 6  # steps
_NOW = 1_800_000_000  # seconds since 1970
_WILD_DTYPES = "float32", "float64", "int32", "int64"

Magnitudes: TypeAlias = dict[str, list[float]]
"""For dense features: a power of ten for each column, or one for all, that real numbers come up to."""


def sample(signature: Signature, rng: np.random.Generator, rows: int, longest: int = 4) -> Rows:
    """A batch near that size."""
    return sample_rows(signature, rng, sample_lengths(signature, rng, rows, longest))


def sample_lengths(signature: Signature, rng: np.random.Generator, rows: int, longest: int = 4) -> Ints:
    """(rows, features), for a batch near that size."""
    return fitted(signature, rng, rng.integers(0, longest + 1, (signature.shapes.nearest(rows), len(signature.sparse))))


def fitted(signature: Signature, rng: np.random.Generator, lengths: Ints) -> Ints:
    """`lengths` (rows, features), changed as far as needed for the model to take them with no padding."""
    shortest = np.array([feature.min_length for feature in signature.sparse], np.int64)
    longest = np.array([2**31 if f.max_length is None else f.max_length for f in signature.sparse], np.int64)
    lengths = lengths.clip(shortest, longest)
    for bound in signature.shapes.id_counts:
        inside = np.isin(np.arange(len(shortest)), bound.features)
        while True:
            total = int(lengths[:, inside].sum())
            change = max(bound.min, total if bound.max is None else min(total, bound.max)) - total
            free = np.flatnonzero(inside & (lengths < longest if change > 0 else lengths > shortest))
            if not change or not len(free):
                break
            lengths.flat[rng.permutation(free)[: abs(change)]] += np.sign(change)
    return lengths


def sample_rows(signature: Signature, rng: np.random.Generator, lengths: Ints, positive: bool = True) -> Rows:
    """Random values for those `lengths`. Some models give only NaN unless their plain numbers are `positive`."""
    rows = with_lengths(signature, lengths)
    ends = np.array(
        [(f.min_id, f.ids) if f.ids is not None else (0, _PLAIN_IDS) for f in signature.sparse], np.int64
    ).reshape(-1, 2)
    rows.values[:] = _ids(rng, *ends[rows.features].repeat(rows.lengths, 0).T)
    if rows.weights is not None:
        weighted = np.array([feature.weighted for feature in signature.sparse])[rows.features].repeat(rows.lengths)
        rows.weights[weighted] = rng.uniform(0.5, 1.5, weighted.sum())
    for feature, array in zip(signature.dense, rows.dense, strict=True):
        array[:] = _dense(feature, rng, len(array), positive).reshape(array.shape)
    return rows


def magnitudes_of(numbers: Array) -> list[float]:
    """For each column of (rows, columns), with the sign of its largest number. They give away none of the numbers."""
    finite = np.nan_to_num(numbers.astype(np.float64), posinf=0, neginf=0)
    largest = np.take_along_axis(finite, np.abs(finite).argmax(0)[None], 0)[0]
    powers = 10 ** np.ceil(np.log10(np.abs(largest).clip(1e-30, 1e30)))
    return [float(each) for each in np.sign(largest) * powers]


def with_wild_numbers(rows: Rows, signature: Signature, rng: np.random.Generator, real: Sequence[Magnitudes]) -> Rows:
    """Most rows get one kind of number that callers send, in each dense column that has no range. It changes `rows`."""
    for feature, array in zip(signature.dense, rows.dense, strict=True):
        if feature.dtype not in _WILD_DTYPES:
            continue
        flat = array.reshape(len(rows), -1).copy()
        free = [at for at in range(flat.shape[1]) if not (feature.ranges and feature.ranges[at % len(feature.ranges)])]
        for row in range(len(rows)):
            kinds = _wild_numbers(rng, len(free), feature.array_dtype.kind == "f")
            for magnitudes in real:
                kinds.append(_near(rng, magnitudes.get(feature.name), flat[row])[free])
            if (kind := row % (len(kinds) + 2)) < len(kinds):
                flat[row, free] = kinds[kind].astype(flat.dtype)
        array[:] = flat.reshape(array.shape)
    return rows


def _near(rng: np.random.Generator, magnitudes: list[float] | None, tame: Array) -> Array:
    if not magnitudes:
        return tame
    numbers: Array = np.resize(magnitudes, len(tame)) * rng.uniform(0.1, 1, len(tame))
    return numbers if tame.dtype.kind == "f" else numbers.clip(-(most := np.iinfo(tame.dtype).max // 2), most)


def _wild_numbers(rng: np.random.Generator, count: int, floats: bool) -> list[Array]:
    """The kinds come in one order, so that a row's times are near each other in all its features."""
    small, ago = rng.integers(0, 6, count), rng.integers(0, 10 ** rng.integers(2, 8), count)
    return [
        _NOW - ago,
        (_NOW - ago) * 1000,
        small,
        np.full(count, rng.integers(1, 6)),
        np.full(count, rng.uniform(0, 100) if floats else _NOW),
        2 ** rng.integers(0, 31, count),
        rng.integers(-100, 100, count),
        np.where(small < 2, rng.choice([-1, -999, -(10**9)]), small),
        rng.integers(0, 2**32, count),
        rng.normal(0, 20, count) if floats else rng.integers(-(2**63), 2**63 - 1, count),
        np.where(small < 2, 0 if floats else -(2**63), _NOW - ago),
    ]


def other_widths(signature: Signature) -> Iterator[Signature]:
    """With the free widths at their least, and then somewhat above the example's."""

    def least(feature: DenseFeature) -> int:
        assert feature.width
        return feature.width.min

    def wider(feature: DenseFeature) -> int:
        assert feature.width
        size = feature.shape[0] + _WIDER * feature.width.step
        return min(size, feature.width.max or size)

    if signature.free_widths:
        yield from map(signature.at_widths, (least, wider))


def sharing(rows: Rows, signature: Signature, shared: frozenset[str], requests: int) -> Rows:
    """`rows` as that many requests, in each of which all rows have the first one's `shared` features."""
    parts = []
    for chosen in np.array_split(np.arange(len(rows)), min(requests, len(rows))):
        part = rows.take(chosen)
        index = np.where(np.array([f.name in shared for f in signature.sparse], bool), part.index[:1], part.index)
        pairs = zip(signature.dense, part.dense, strict=True)
        dense = DenseBlocks.of([np.broadcast_to(own[:1], own.shape) if f.name in shared else own for f, own in pairs])
        parts.append(replace(part, index=index, dense=dense, shared=shared).take(slice(None)))
    return join(parts)


def _ids(rng: np.random.Generator, lows: Ints, ends: Ints) -> Ints:
    """From the start, the middle and the end of each range, so that little of a mapped table is ever read."""
    sizes, drawn = ends - lows, rng.integers(lows, ends) - lows
    near = drawn % 3 * ((sizes - _STRETCH) // 2) + drawn // 3 % _STRETCH
    return lows + np.where(sizes > 10 * _STRETCH, near, drawn)


def _dense(feature: DenseFeature, rng: np.random.Generator, rows: int, positive: bool) -> Array:
    """(rows, columns). An integer with no range may be a count or a divisor, so it is small."""
    shape, kind = (rows, math.prod(feature.shape)), feature.array_dtype.kind
    values: Array
    if kind == "f":
        values = rng.uniform(0.05, 1, shape) if positive else rng.normal(size=shape)
    else:
        values = rng.integers(0, 2, shape) + (positive and kind != "b")
    if columns := [at for at, found in enumerate(feature.ranges) if found]:
        held = np.iinfo(feature.array_dtype.name if kind in "iu" else "int16" if feature.dtype != "float16" else "int8")
        ends = np.array([found for found in feature.ranges if found], np.int64).clip(held.min, held.max - 1)
        values[:, columns] = _ids(rng, *np.broadcast_to((ends + np.array([0, 1])).T[:, None], (2, rows, len(columns))))
    return values
