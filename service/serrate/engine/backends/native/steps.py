"""Writes the native engine's steps, and keeps track of where each number of a row lies."""

from typing import TypeAlias

import numpy as np

from serrate import extension
from serrate.engine.backends import Unsupported
from serrate.rows import Array, Ints

Places: TypeAlias = Ints
"""Where some of a row's numbers lie. Each is a buffer and a column, as `buffer << 24 | column`."""
Span: TypeAlias = tuple[int, int, int]

MOST_WEIGHT_BYTES = 64 << 20  # each process lays out its own copy
_COLUMN_BITS = 24
_FIRST_PROMISE = 1 << 20  # buffers from here on hold dot products that have no step yet


class StepWriter:
    """Moving numbers about takes no step: a copy is made only where a step needs its operand in one piece."""

    def __init__(self) -> None:
        self.steps = extension.native.Steps()
        self._buffers = 0
        self._promises: list[tuple[Places, Places]] = []
        self._gathered: dict[bytes, Span] = {}
        self._weight_bytes = 0

    def input(self, width: int) -> Places:
        self.steps.input(width)
        return self._add(width)

    def constant(self, values: Array) -> Places:
        self.steps.constant(self._counted(values))
        return self._add(values.size).reshape(values.shape)

    def linear(self, x: Places, weight: Array, bias: Array, relu: bool) -> Places:
        if not np.isfinite(self._counted(weight)).all():
            raise Unsupported("a layer's weights are not all finite")
        self.steps.linear(self._span(x), weight, bias, relu)
        return self._add(len(weight))

    def apply(self, operation: str, a: Places, b: Places) -> Places:
        self.steps.apply(operation, self._span(a), self._span(b))
        return self._add(a.size).reshape(a.shape)

    def dots(self, left: Places, right: Places) -> Places:
        """(m, n) from (m, length) and (n, length). Only those that are used are ever computed."""
        self._promises.append((left, right))
        return _places(_FIRST_PROMISE + len(self._promises) - 1, len(left) * len(right)).reshape(len(left), -1)

    def output(self, result: Places) -> None:
        self.steps.output(self._span(result))

    def _span(self, places: Places) -> Span:
        key = places.tobytes()
        if key not in self._gathered:
            flat = self._kept(places.ravel())
            starts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)
            buffers, columns = np.divmod(flat[starts], 1 << _COLUMN_BITS)
            lengths = np.diff(starts, append=len(flat))
            spans = list(zip(buffers.tolist(), columns.tolist(), lengths.tolist(), strict=True))
            if len(spans) != 1:
                self.steps.gather(spans)
                self._add(len(flat))
            self._gathered[key] = spans[0] if len(spans) == 1 else (self._buffers - 1, 0, len(flat))
        return self._gathered[key]

    def _kept(self, places: Places) -> Places:
        """`places`, with a step for the dot products that were promised among them."""
        buffers, columns = np.divmod(places, 1 << _COLUMN_BITS)
        places = places.copy()
        for buffer in np.unique(buffers[buffers >= _FIRST_PROMISE]):
            left, right = self._promises[buffer - _FIRST_PROMISE]
            vectors = [self._span(vector) for vector in (*left, *right)]
            i, j = np.divmod(columns[buffers == buffer], len(right))
            self.steps.dots(vectors, np.column_stack([i, j + len(left)]).tolist())
            places[buffers == buffer] = self._add(len(i))
        return places

    def _add(self, width: int) -> Places:
        self._buffers += 1
        return _places(self._buffers - 1, width)

    def _counted(self, weights: Array) -> Array:
        self._weight_bytes += weights.nbytes
        if self._weight_bytes > MOST_WEIGHT_BYTES:
            raise Unsupported(f"its layers weigh more than {MOST_WEIGHT_BYTES >> 20} MiB")
        return weights


def _places(buffer: int, width: int) -> Places:
    if not 0 < width < 1 << _COLUMN_BITS:
        raise Unsupported(f"it makes a tensor with {width} numbers in a row")
    return np.arange(width) + (buffer << _COLUMN_BITS)
