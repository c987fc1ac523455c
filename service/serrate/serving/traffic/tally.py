"""What sampled requests showed of each feature, as arrays. Nothing here loops over rows, nor a sample over lists."""

import numpy as np

from serrate.core.profile import EDGES, Dense, Sparse, binned
from serrate.core.rows import Array, Ints, Rows, offsets_of
from serrate.core.signature import Signature

MOST_LISTS = 8192  # looked at in one request
REMEMBERED = 256  # ids of each feature

_EDGES = np.array(EDGES[1:])
_INT64 = np.iinfo(np.int64)


class Tally:
    def __init__(self, signature: Signature) -> None:
        self.signature, width = signature, len(signature.sparse)
        self.sampled = 0
        self.smallest, self.largest = np.full(width, _INT64.max), np.full(width, _INT64.min)  # (features,)
        self.pairs, self.matches = np.zeros(width, np.int64), np.zeros(width, np.int64)  # (features,)
        self.lists, self.ids = np.zeros((width, len(EDGES))), np.zeros((width, len(EDGES)))  # (features, bins)
        self.dense: dict[str, tuple[float, float]] = {}

    def absorb(self, other: "Tally") -> None:
        self.sampled += other.sampled
        np.minimum(self.smallest, other.smallest, out=self.smallest)
        np.maximum(self.largest, other.largest, out=self.largest)
        self.pairs += other.pairs
        self.matches += other.matches
        self.lists += other.lists
        self.ids += other.ids
        for name, ends in other.dense.items():
            self.widen(name, *ends)

    def widen(self, name: str, smallest: float, largest: float) -> None:
        least, most = self.dense.get(name, (smallest, largest))
        self.dense[name] = min(least, smallest), max(most, largest)

    def id_ranges(self) -> dict[str, tuple[int, int]]:
        """Of the sparse features that had any id."""
        found = zip(self.signature.sparse, self.smallest.tolist(), self.largest.tolist(), strict=True)
        return {feature.name: (least, most) for feature, least, most in found if least <= most}

    def profiles(self) -> tuple[dict[str, Sparse], dict[str, Dense]]:
        sparse, ranges = {}, self.id_ranges()
        for f, feature in enumerate(self.signature.sparse if self.sampled else ()):
            used = np.flatnonzero(self.ids[f])
            lists, (least, most) = self.lists[f, used], ranges.get(feature.name, (None, None))
            lengths = binned(zip((self.ids[f, used] / lists).round(3).tolist(), lists.tolist(), strict=True))
            empty = round(float(self.lists[f, 0]), 3)
            sparse[feature.name] = Sparse(least, most, int(self.pairs[f]), int(self.matches[f]), empty, lengths)
        return sparse, {name: Dense(*ends) for name, ends in self.dense.items()}


class TrafficCounter:
    """Adds requests to a tally. To measure skew it remembers some recent ids, which never leave it."""

    def __init__(self, signature: Signature) -> None:
        self._signature, width = signature, len(signature.sparse)
        self._rng = np.random.default_rng()
        self._first_bins = np.arange(width) * len(EDGES)  # (features,)
        self._recent = np.zeros((width, REMEMBERED), np.int64)  # (features, ids), each a ring
        self._seen = np.zeros(width, np.int64)  # (features,)
        self._slots = np.arange(REMEMBERED)

    def add(self, tally: Tally, rows: Rows, weight: float) -> None:
        """`rows` are not empty, and stand for `weight` requests."""
        tally.sampled += 1
        for feature, array in zip(self._signature.dense, rows.dense, strict=True):
            if array.size:
                values = (array[:1] if feature.name in rows.shared else array).ravel()
                number = float if array.dtype.kind == "f" else int
                if not np.isnan(least := np.fmin.reduce(values)):  # NaN stands for a missing value
                    tally.widen(feature.name, number(least), number(np.fmax.reduce(values)))
        if self._signature.sparse:
            self._add_lengths(tally, rows, weight)
        if len(rows.values):
            starts = offsets_of(rows.lengths)[:-1]  # (bags,)
            self._add_ranges(tally, rows, starts)
            self._add_skew(tally, rows, starts)

    def _add_lengths(self, tally: Tally, rows: Rows, weight: float) -> None:
        index, most = rows.index, max(1, MOST_LISTS // len(self._first_bins))
        if len(index) > most:
            index = index[self._rng.integers(len(index), size=most)]
        lengths = rows.lengths[index]  # (rows, features)
        weights = np.full(lengths.shape, weight * len(rows) / len(index))
        if rows.shared:
            weights[:, [feature.name in rows.shared for feature in self._signature.sparse]] /= len(rows)
        cells = (_EDGES.searchsorted(lengths, "right") + self._first_bins).ravel()
        np.add.at(tally.lists.ravel(), cells, weights.ravel())
        np.add.at(tally.ids.ravel(), cells, (weights * lengths).ravel())

    def _add_ranges(self, tally: Tally, rows: Rows, starts: Ints) -> None:
        full: Array = rows.lengths > 0
        features, starts = rows.features[full], starts[full]
        np.minimum.at(tally.smallest, features, np.minimum.reduceat(rows.values, starts))
        np.maximum.at(tally.largest, features, np.maximum.reduceat(rows.values, starts))

    def _add_skew(self, tally: Tally, rows: Rows, starts: Ints) -> None:
        """One id of each feature, from one row, is compared with those of earlier requests."""
        row, place = self._rng.random(2)
        bags = rows.index[int(row * len(rows))]
        (features,) = rows.lengths[bags].nonzero()
        bags = bags[features]
        ids, seen = rows.values[starts[bags] + (place * rows.lengths[bags]).astype(np.int64)], self._seen[features]
        tally.matches[features] += ((self._recent[features] == ids[:, None]) & (self._slots < seen[:, None])).sum(1)
        tally.pairs[features] += np.minimum(seen, REMEMBERED)
        self._recent[features, seen % REMEMBERED] = ids
        self._seen[features] = seen + 1
