"""Learns how a model behaves by scoring made-up rows, so that nothing about batching rests on an assumption."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from serrate.batching.collate import collate, row_capacity
from serrate.engine import Engine
from serrate.errors import LoadError
from serrate.rows import Column, Ints, Rows, Scores, join, offsets_of, ranges
from serrate.signature import Signature
from serrate.traffic.samples import fitted, sample_lengths, sample_rows

_CUSTOMARY_MINIMUM = 2  # export treats sizes 0 and 1 as special, and so states this for most dynamic sizes
_SAME_KERNELS = 1e-6
_STRETCH = 300  # ids


class Probe:
    """`tolerance` is the rounding that may separate two ways to one score, relative to the output's largest."""

    def __init__(self, signature: Signature, tolerance: float, one_id_each: bool = False) -> None:
        self.signature, self._tolerance = signature, tolerance
        self._one_id_each = one_id_each  # for models that take few other lengths
        self._rng = np.random.default_rng(0)

    def sample(self, rows: int, longest: int = 4, positive: bool = False) -> Rows:
        lengths = sample_lengths(self.signature, self._rng, rows, longest)
        if self._one_id_each:
            lengths = fitted(self.signature, self._rng, np.ones_like(lengths))
        return self._rows(self.signature, lengths, positive)

    def samples(self) -> Iterator[Rows]:
        """Small and larger batches, with short and long lists."""
        yield self.sample(5)
        yield self.sample(3, longest=min(300, 30_000 // max(1, len(self.signature.sparse))), positive=True)
        yield self.sample(37, longest=2, positive=True)

    def score(self, engine: Engine, rows: Rows) -> Scores:
        batch = collate([rows], self.signature)
        return batch.split(engine.run(engine.prepare(batch.rows)))[0]

    def agree(
        self, reference: Engine, engine: Engine, samples: Iterable[Rows] | None = None, tolerance: float = 0
    ) -> bool:
        pairs = ((self.score(reference, rows), self.score(engine, rows)) for rows in samples or self.samples())
        return all(self._close(expected, found, tolerance) for expected, found in pairs)

    def largest_difference(self, reference: Engine, engine: Engine) -> float:
        rows = self.sample(256, positive=True)
        pairs = zip(self.score(reference, rows).values(), self.score(engine, rows).values(), strict=True)
        gaps = [np.abs(a.values - b.values) for a, b in pairs if a.values.dtype.kind == "f" and a.lengths is None]
        return max((float(gap[np.isfinite(gap)].max(initial=0)) for gap in gaps), default=0.0)

    def require_repeatable(self, engine: Engine) -> None:
        rows = self.sample(37, positive=True)
        if not self._close(self.score(engine, rows), self.score(engine, rows), _SAME_KERNELS):
            raise LoadError("it scores the same rows differently each time: call model.eval(), then export again")

    def rows_are_independent(self, engine: Engine) -> bool:
        """Whether rows keep their scores alone, reordered, padded and among other rows."""
        for rows in self.samples():
            count, whole = len(rows), self.score(engine, rows)
            half = np.arange(max(1, count // 2))
            # With every shape unchanged the same kernels run, so even a faint influence shows.
            others = self._rows(self.signature, rows.lengths[rows.index]).take(slice(len(half), None))
            among_others = self.score(engine, join([rows.take(half), others]))
            if not self._close(_rows_of(whole, half), _rows_of(among_others, half), _SAME_KERNELS):
                return False
            choices = [np.roll(np.arange(count), 1)]
            choices += [half, np.array([count - 1])] if row_capacity(self.signature) != 0 else []
            for chosen in choices:
                try:
                    part = self.score(engine, rows.take(chosen))
                except Exception:
                    return False
                if not self._close(_rows_of(whole, chosen), part, scale=whole):
                    return False
        return True

    def without_false_minimums(self, engine: Engine) -> Signature:
        """Drop each minimum of 2 below which the graph runs all the same, and gives what it gives with padding."""
        shapes = self.signature.shapes
        counts = [replace(c, min=0) if c.min <= _CUSTOMARY_MINIMUM and c.min != c.max else c for c in shapes.id_counts]
        relaxations: list[dict[str, Any]] = [{"id_counts": tuple(c for c in counts if c.min or c.max is not None)}]
        if shapes.min_rows <= _CUSTOMARY_MINIMUM and shapes.min_rows != shapes.max_rows:
            relaxations.append({"min_rows": 1})
        for change in relaxations:
            relaxed = replace(self.signature, shapes=replace(self.signature.shapes, **change))
            if relaxed != self.signature and all(self._runs(engine, rows) for rows in self._smallest(relaxed)):
                self.signature = relaxed
        return self.signature

    def _rows(self, signature: Signature, lengths: Ints, positive: bool = False) -> Rows:
        """Ids are from the start, the middle and the end of a table, so that little of a mapped one is ever read."""
        rows = sample_rows(signature, self._rng, lengths, positive)
        sizes = np.array([feature.ids or 0 for feature in signature.sparse], np.int64)[rows.features].repeat(
            rows.lengths
        )
        near = rows.values % 3 * (sizes - _STRETCH) // 2 + rows.values // 3 % _STRETCH
        return replace(rows, values=np.where(sizes > 10 * _STRETCH, near, rows.values))

    def _smallest(self, signature: Signature) -> Iterator[Rows]:
        shape = (signature.shapes.nearest(1), len(signature.sparse))
        layouts = [np.ones(shape, np.int64)]
        if not self._one_id_each:
            layouts += [np.zeros(shape, np.int64), np.eye(*shape, dtype=np.int64), 3 * layouts[0]]
        for lengths in layouts:
            yield self._rows(signature, fitted(signature, self._rng, lengths), positive=True)

    def _runs(self, engine: Engine, rows: Rows) -> bool:
        try:
            unpadded = engine.run(engine.prepare(rows))
            return not self.signature.shapes.rows_independent or self._close(self.score(engine, rows), unpadded)
        except Exception:
            return False

    def _close(self, expected: Scores, found: Scores, tolerance: float = 0, scale: Scores | None = None) -> bool:
        for name, (values, lengths) in expected.items():
            other = found[name]
            if values.shape != other.values.shape or np.any(lengths != other.lengths):
                return False
            reference = (scale or expected)[name].values.astype(np.float64)
            largest = np.abs(reference[np.isfinite(reference)]).max(initial=0.1)
            limit = (tolerance or self._tolerance) * largest if values.dtype.kind == "f" else 0
            if not np.allclose(values, other.values, rtol=0, atol=limit, equal_nan=True):
                return False
        return True


def _rows_of(scores: Scores, chosen: np.ndarray) -> Scores:
    return {
        name: Column(values[chosen])
        if lengths is None
        else Column(values[ranges(offsets_of(lengths)[chosen], lengths[chosen])], lengths[chosen])
        for name, (values, lengths) in scores.items()
    }
