"""How long a batch will take, judged by earlier ones. Pure logic."""

import math
from bisect import bisect_left, bisect_right
from itertools import combinations
from typing import NamedTuple

import numpy as np

NEWEST_SHARE = 0.25
LONGEST_SHARE = 0.25
"""Of the latency target, that one batch may take."""
REFIT_EVERY, REFIT_SEARCHES_EVERY = 512, 32


class CostModel(NamedTuple):
    """Seconds for a batch: `fixed + per_row * rows + per_id * ids`."""

    fixed: float = 0.0
    per_row: float = 0.0
    per_id: float = 0.0

    def seconds(self, rows: int, ids: int) -> float:
        return self.fixed + self.per_row * rows + self.per_id * ids

    def budget(self, target: float) -> tuple[float, float]:
        """The rows and the ids that one batch should hold at most, for a latency `target` in seconds.

        A batch is long enough to hide its fixed cost, and short enough for others to get their turn in time.
        """
        seconds = min(LONGEST_SHARE * target, max(target / 100, 30 * self.fixed))
        return seconds / self.per_row if self.per_row else math.inf, seconds / self.per_id if self.per_id else math.inf


class Costs:
    """A running mean for each size of batch, and a line through those means.

    Sizes step by the engine's buckets, the row counts to which it pads, and beyond those by powers of two.
    So a size that no traffic has keeps what the warm-up measured, and the line stays right beyond today's sizes.
    """

    def __init__(self, buckets: tuple[int, ...] = ()) -> None:
        self.buckets = buckets
        self._means: dict[tuple[int, int], tuple[float, float, float]] = {}  # rows, ids, seconds
        self._line, self._due = CostModel(), 0

    @property
    def line(self) -> CostModel:
        """All zeros until three sizes have run."""
        if self._due <= 0 and len(self._means) >= 3:
            self._line, self._due = _fit(np.array(list(self._means.values()))), REFIT_EVERY
        return self._line

    def predict(self, rows: int, ids: int) -> float:
        """Seconds, or infinity for a size that has not run yet."""
        mean = self._means.get(self._size(rows, ids))
        return math.inf if mean is None else mean[2]

    def expect(self, rows: int, ids: int) -> float:
        """Seconds: what its bucket has cost or, failing that, what the line says of the padded batch."""
        bucket = self._bucket_of(rows)
        mean = self._means.get(self._size(rows, ids)) if bucket else None
        return mean[2] if mean else self._line.seconds(bucket or rows, ids)

    def bucket_below(self, rows: float) -> float:
        """The most rows, up to that many, that need no padding."""
        at = bisect_right(self.buckets, rows)
        return self.buckets[at - 1] if 0 < at < len(self.buckets) else rows

    def set_buckets(self, buckets: tuple[int, ...]) -> None:
        """What was measured stands for the size that it now falls in, until that runs."""
        self.buckets, self._due = buckets, 0
        self._means = {self._size(round(mean[0]), round(mean[1])): mean for mean in self._means.values()}

    def record(self, rows: int, ids: int, seconds: float) -> None:
        size = self._size(rows, ids)
        self._due = self._due - 1 if size in self._means else 0
        r, i, s = self._means.get(size, (rows, ids, seconds))
        self._means[size] = (
            r + NEWEST_SHARE * (rows - r),
            i + NEWEST_SHARE * (ids - i),
            s + NEWEST_SHARE * (seconds - s),
        )

    def _bucket_of(self, rows: int) -> int:
        """0 where there is none."""
        buckets = self.buckets
        return buckets[bisect_left(buckets, rows)] if buckets and rows <= buckets[-1] else 0

    def _size(self, rows: int, ids: int) -> tuple[int, int]:
        """Under a thousand ids, their number hardly shows."""
        return self._bucket_of(rows) or -rows.bit_length(), (ids >> 10).bit_length()


class SearchCosts(Costs):
    """Those of batches of retrievals, by their numbers of users. The fixed part is the pass over the catalogue."""

    @property
    def line(self) -> CostModel:
        """Until three sizes have run, it takes users to share nothing."""
        if len(self._means) >= 3:
            return super().line
        return CostModel(0, min((seconds / users for users, _, seconds in self._means.values()), default=0))

    def record(self, rows: int, ids: int, seconds: float) -> None:
        """Filters and changes of items move these costs, and such batches are few, so it refits sooner."""
        super().record(rows, 0, seconds)
        self._due = min(self._due, REFIT_SEARCHES_EVERY)

    def most_users(self, target: float) -> int:
        """In one batch, for a latency `target` in seconds. It goes only a little beyond what has been measured.

        The fixed part is left out: it is small while all users have narrow filters, but the next may share a pass.
        """
        per_user, measured = self.line.per_row, max((users for users, _, _ in self._means.values()), default=0)
        return max(1, int(min(LONGEST_SHARE * target / per_user if per_user else math.inf, 4 * measured)))


def _fit(points: np.ndarray) -> CostModel:
    """Least squares on relative errors, with no term below zero. `points` is (sizes, 3)."""
    terms = np.column_stack([np.ones(len(points)), points[:, :2]]) / np.maximum(points[:, 2:], 1e-9)
    best, least = np.zeros(3), math.inf
    for used in (list(used) for count in (1, 2, 3) for used in combinations(range(3), count)):
        line = np.zeros(3)
        line[used] = np.linalg.lstsq(terms[:, used], np.ones(len(terms)))[0]
        error = float(np.square(terms @ line - 1).sum())
        if line.min() >= 0 and error < least:
            best, least = line, error
    return CostModel(*best.tolist())
