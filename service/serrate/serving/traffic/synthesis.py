"""Seeded requests that a model takes: like those of a profile where there is one, and plain ones where not."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from serrate.core.bounds import ANY_ID, Feature, exact_range, from_zero, max_length, overlap, ranges_of
from serrate.core.dense import DenseBlocks
from serrate.core.profile import Dense, Profile, RequestKind, Sizes, Sparse
from serrate.core.rows import Array, Ints, Rows, offsets_of
from serrate.core.samples import fitted
from serrate.core.signature import DenseFeature, IdCount, IdRange, Shapes, Signature
from serrate.serving.traffic.skew import SkewedIds, solve
from serrate.wire.request import Limits
from serrate.wire.spec import HARMLESS_CELLS

PLAIN = Sparse(empty=1.0, lengths=dict.fromkeys(range(1, 10), 1.0))
PLAIN_IDS = 1000  # where no table bounds a feature
BFLOAT16_MOST = 2.0**128 - 2.0**120


class Synthesizer:
    def __init__(
        self, signature: Signature, limits: Limits, profile: Profile | None, seed: int = 0, rows: int | None = None
    ) -> None:
        """`rows` fixes the rows in a request. Whatever the profile says is cut down to what the model takes."""
        self._signature, self._limits, self._rng = signature, limits, np.random.default_rng(seed)
        kinds = [kind for kind in (profile.kinds if profile else []) if any(kind.rows.values())] or [
            RequestKind((), {1: 1})
        ]
        if rows is not None:
            kinds = [RequestKind(kind.shared, {rows: sum(kind.rows.values())}) for kind in kinds]
        self._shared = [frozenset(kind.shared).intersection(signature.features) for kind in kinds]
        self._kinds = _Draws([{at: sum(kind.rows.values()) for at, kind in enumerate(kinds)}])
        self._rows = _Draws([kind.rows for kind in kinds])

        recorded = _calibrated(profile) if profile else {}
        sparse = [recorded.get(feature.name, PLAIN) for feature in signature.sparse]
        self._lengths = _Draws([seen.lengths | {0: seen.empty + seen.lengths.get(0, 0)} for seen in sparse])
        self._ids = SkewedIds(
            [
                (*_id_ranges(feature, seen, PLAIN_IDS)[0], seen.matches / (seen.pairs or 1))
                for feature, seen in zip(signature.sparse, sparse, strict=True)
            ]
        )
        self._dense = [_DenseValues(f, profile.dense.get(f.name) if profile else None) for f in signature.dense]
        self._bounded = replace(signature, sparse=tuple(replace(f, max_length=max_length(f)) for f in signature.sparse))

    def request(self) -> Rows:
        """Its bags lie feature after feature."""
        signature, rng, width = self._signature, self._rng, len(self._signature.sparse)
        (kind,) = self._kinds.draw(rng, np.zeros(1, np.int64))
        count = self._row_count(int(self._rows.draw(rng, np.array([kind]))[0]))
        shared = self._shared[kind] if count else frozenset()
        once = np.array([feature.name in shared for feature in signature.sparse], np.bool_)  # (features,)

        lengths = self._lengths.draw(rng, np.tile(np.arange(width), (count, 1)))  # (rows, features)
        lengths = self._fit(np.where(once, lengths[:1], lengths))
        uneven = once & (lengths != lengths[:1]).any(0)  # fitting may have changed a shared list in some rows
        once, shared = once & ~uneven, shared - {signature.sparse[f].name for f in np.flatnonzero(uneven)}

        bags = np.where(once, 1, count)  # (features,)
        index = offsets_of(bags)[:-1] + np.arange(count)[:, None] * ~once
        features, flat = np.arange(width).repeat(bags), np.zeros(bags.sum(), np.int64)
        flat[index] = lengths
        owners = features.repeat(flat)  # (ids,)
        weights = None
        if signature.weighted:
            weighted = np.array([feature.weighted for feature in signature.sparse])[owners]
            weights = np.where(weighted, rng.uniform(0.5, 1.5, len(owners)), 1).astype(np.float32)
        dense = [
            np.broadcast_to(values.draw(rng, 1 if f.name in shared else count), (count, *f.shape))
            for f, values in zip(signature.dense, self._dense, strict=True)
        ]
        return Rows(self._ids.draw(rng, owners), weights, flat, features, index, DenseBlocks.of(dense), shared)

    def _row_count(self, wanted: int) -> int:
        signature, limits = self._signature, self._limits
        cells = len(signature.sparse) + sum(int(np.prod(feature.shape)) for feature in signature.dense)
        least_ids = sum(feature.min_length for feature in signature.sparse)
        most = min(max(HARMLESS_CELLS, limits.max_ids) // max(1, cells), limits.max_ids // max(1, least_ids))
        wanted = min(wanted, limits.max_rows, max(1, most))
        return wanted if signature.shapes.rows_independent else signature.shapes.nearest(wanted)

    def _fit(self, lengths: Ints) -> Ints:
        signature, shapes, most = self._bounded, self._signature.shapes, self._limits.max_ids
        shortest = np.array([feature.min_length for feature in signature.sparse], np.int64)
        lengths = fitted(replace(signature, shapes=Shapes()), self._rng, lengths)
        if (total := int(lengths.sum())) > most:
            least = int(shortest.sum()) * len(lengths)
            lengths = shortest + (lengths - shortest) * max(0, most - least) // max(1, total - least)
        if not shapes.rows_independent:
            return fitted(signature, self._rng, lengths)
        # The server splits and pads, so each row need only fit into a batch with its padding.
        padding = shapes.min_rows - 1 + any(bound.min for bound in shapes.id_counts)
        for bound in shapes.id_counts:
            if bound.max is not None:
                inside = list(bound.features)
                room = bound.max - padding * int(shortest[inside].sum())
                alone = replace(signature, shapes=Shapes(id_counts=(IdCount(bound.argument, bound.features, 0, room),)))
                for row in np.flatnonzero(lengths[:, inside].sum(1) > room):
                    lengths[row] = fitted(alone, self._rng, lengths[row : row + 1])[0]
        return lengths


class _DenseValues:
    """Unrecorded values are small and positive: a model may take their logarithm, or work out an index from them."""

    def __init__(self, feature: DenseFeature, seen: Dense | None) -> None:
        self._feature = feature
        ranges = np.array(_id_ranges(feature, seen, plain=2), np.int64).reshape(-1, 2)
        self._mins, self._maxs = (ends.reshape(feature.shape) for ends in ranges.T)
        self._is_id = np.array([ids is not None for ids in ranges_of(feature)], np.bool_).reshape(feature.shape)
        self._floats = (seen.smallest, seen.largest) if seen else (0.05, 1.0)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        feature, shape = self._feature, (count, *self._feature.shape)
        if feature.array_dtype.kind != "f":
            return self._ids(rng, shape).astype(feature.array_dtype)
        limit = BFLOAT16_MOST if feature.dtype == "bfloat16" else float(np.finfo(feature.dtype).max)
        least, most = (min(max(end, -limit), limit) for end in self._floats)
        shares = rng.random(shape)
        values: Array = (least * (1 - shares) + most * shares).clip(least, most)
        if feature.ranges:
            values = np.where(self._is_id, self._ids(rng, shape), values)
        return np.asarray(values, feature.array_dtype)

    def _ids(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Ints:
        return rng.integers(self._mins, self._maxs, shape, endpoint=True)


class _Draws:
    """Several distributions of sizes, end to end, so that one search draws from them all."""

    def __init__(self, distributions: Sequence[Sizes]) -> None:
        sizes, ends = [], []
        for at, counts in enumerate(distributions):
            used = {size: count for size, count in counts.items() if count} or {0: 1}
            totals = np.cumsum(list(used.values()))
            sizes += list(used)
            ends += (at + totals / totals[-1]).tolist()
        self._sizes, self._ends = np.array(sizes, np.float64), np.array(ends)

    def draw(self, rng: np.random.Generator, which: Ints) -> Ints:
        """A size of 20.25 comes out as 21 one time in four."""
        chances, rounding = rng.random((2, *which.shape), np.float32)
        sizes: Array = self._sizes[self._ends.searchsorted(which + chances, "right")] + rounding
        return sizes.astype(np.int64)


def _calibrated(profile: Profile) -> dict[str, Sparse]:
    """A sample misjudges a long tail, but the count of all ids is exact. So long lists get more or less weight, until
    the two agree. Empty shares, and the lengths that occur, stay as they are.
    """
    requests = [
        (kind.shared, sum(kind.rows.values()), sum(s * n for s, n in kind.rows.items())) for kind in profile.kinds
    ]
    features = {}  # each has its lengths, their counts, and how many lists that are not empty it had in all
    for name, seen in profile.sparse.items():
        if full := sum(seen.lengths.values()):
            lists = sum(count if name in shared else rows for shared, count, rows in requests)
            lengths, counts = np.array(list(seen.lengths.items())).T
            features[name] = lengths, counts, lists * full / (full + seen.empty)

    def tilted(lengths: Array, counts: Array, tilt: float) -> Array:
        weights: Array = counts * (1 + lengths) ** tilt
        return weights * float(counts.sum() / weights.sum())

    def ids(tilt: float) -> float:
        return float(sum(n * np.average(s, weights=tilted(s, counts, tilt)) for s, counts, n in features.values()))

    tilt, sparse = solve(ids, profile.ids, -0.5, 0.5), dict(profile.sparse)
    for name, (lengths, counts, _) in features.items():
        seen, weights = sparse[name], tilted(lengths, counts, tilt).tolist()
        calibrated = dict(zip(seen.lengths, weights, strict=True))
        sparse[name] = Sparse(seen.smallest, seen.largest, seen.pairs, seen.matches, seen.empty, calibrated)
    return sparse


def _id_ranges(feature: Feature, seen: Sparse | Dense | None, plain: int) -> list[IdRange]:
    """For each column, the recorded ids that it takes or, where there are none such, those of its table.

    A column with no range then gets the first `plain` ids.
    """
    recorded = IdRange(0, -1)
    if seen and seen.smallest is not None and seen.largest is not None:
        recorded = IdRange(int(seen.smallest), int(seen.largest))
    ranges = []
    for ids in ranges_of(feature):
        valid = overlap(exact_range(ids, feature.dtype), ANY_ID)
        least, most = overlap(recorded, valid)
        if least > most:
            least, most = from_zero(valid) if ids else overlap(valid, IdRange(0, plain - 1))
        ranges.append(IdRange(least, max(least, most)))
    return ranges
