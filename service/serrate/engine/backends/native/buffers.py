"""Gives steps to the extension, and copies an operand only where it does not lie as the kernel reads it."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from serrate.core import extension
from serrate.core.rows import Array, Ints
from serrate.engine.backends import Unsupported

MOST_WEIGHT_BYTES = 64 << 20  # each process lays out its own copy
_COLUMN_BITS = 24
_SHORTEST_LINE = 8  # of an elementwise step; a copy costs less than shorter ones
_SHORTEST_CONSTANT_LINE, _MOST_REPEATED = 64, 4096  # a constant is copied only once, but takes room in the cache


class Buffers:
    """Takes and gives addresses within a row, as `buffer << 24 | column`. Each method's result is flat."""

    def __init__(self) -> None:
        self.steps = extension.native.Steps()
        self._count = self._inputs = self._weight_bytes = 0
        self._constants: list[int] = []
        self._gathered: dict[bytes, Ints] = {}
        self._layers: dict[Hashable, tuple[Any, Array]] = {}  # with its weight, whose address is then not reused

    def input(self, width: int, argument: int, owners: int | None) -> Ints:
        self.steps.input(width, argument, owners)
        self._inputs += 1
        return self._add(width)

    def constant(self, values: Array) -> Ints:
        self.steps.constant(self._counted(values))
        self._constants.append(self._count)
        return self._add(values.size)

    def linear(self, x: Ints, weight: Array, bias: Array, relu: bool) -> Ints:
        if (key := (weight.ctypes.data, weight.shape, weight.strides, bias.tobytes(), relu)) not in self._layers:
            if not np.isfinite(self._counted(weight)).all():
                raise Unsupported("a layer's weights are not all finite")
            self._layers[key] = extension.native.Linear(weight, bias, relu), weight
        self.steps.linear(self._starts(x), self._layers[key][0])
        return self._add(len(x) * len(weight))

    def product(self, a: Ints, matrices: Ints, counts: Ints) -> Ints:
        """The lines of `a`, `counts[i]` at a time, each times matrix i."""
        _, inputs, outputs = matrices.shape
        strides, buffers = np.unique(np.diff(matrices[:, :, 0])), matrices[:, :, 0] >> _COLUMN_BITS
        regular = len(strides) < 2 and (strides >= 0).all() and not np.diff(buffers).any()
        if not (regular and _is_contiguous(matrices) and buffers.min() >= self._inputs):
            matrices = self._gather(matrices)
        stride = int(matrices[0, 1, 0] - matrices[0, 0, 0]) if inputs > 1 else 0
        self.steps.product(self._starts(a), matrices[:, 0, 0], counts.tolist(), inputs, outputs, stride)
        return self._add(len(a) * outputs)

    def shared_product(self, a: Ints, matrices: Ints, counts: Ints) -> Ints:
        """`product`, for matrices that are all in one input with an entry for each request."""
        self.steps.shared_product(self._starts(a), matrices.ravel(), counts.tolist(), *matrices.shape[1:])
        return self._add(len(a) * matrices.shape[2])

    def dots(self, a: Ints, b: Ints, left: Ints, right: Ints) -> Ints:
        """Line `left[i]` of `a` with line `right[i]` of `b`."""
        self.steps.dots(self._starts(a)[left], self._starts(b)[right], a.shape[1])
        return self._add(len(left))

    def softmax(self, x: Ints, safe: bool) -> Ints:
        self.steps.softmax(self._starts(x), x.shape[1], safe)
        return self._add(x.size)

    def apply(self, operation: str, *given: Ints) -> Ints:
        """Cuts the numbers into the longest lines in which each operand is a run of neighbours, or one number."""
        count, operands = len(given[0]), [self._gather(x) if self._is_better_copied(x) else x for x in given]
        while (length := math.gcd(*(lengths := list(map(_line_length, operands))))) < min(count, _SHORTEST_LINE):
            worst = lengths.index(min(lengths))
            operands[worst] = self._gather(operands[worst])
        singles = sum(1 << at for at, x in enumerate(operands) if length > 1 and x[0] == x[1])
        self.steps.apply(operation, [x[::length] for x in operands], singles, length)
        return self._add(count)

    def _is_better_copied(self, x: Ints) -> bool:
        """Where the copy costs nothing: another step has it made already, or it is of a constant in short lines."""
        if x.tobytes() in self._gathered:
            return True
        short = _line_length(x) < min(len(x), _SHORTEST_CONSTANT_LINE) and len(x) <= _MOST_REPEATED
        return short and bool(np.isin(x >> _COLUMN_BITS, self._constants).all())

    def _starts(self, lines: Ints) -> Ints:
        return (lines if _is_contiguous(lines) else self._gather(lines))[:, 0]

    def _gather(self, addresses: Ints) -> Ints:
        if (key := addresses.tobytes()) not in self._gathered:
            self.steps.gather(addresses)
            self._gathered[key] = self._add(addresses.size)
        return self._gathered[key].reshape(addresses.shape)

    def _add(self, width: int) -> Ints:
        if not 0 < width < 1 << _COLUMN_BITS:
            raise Unsupported(f"it makes a tensor with {width} numbers in a row")
        self._count += 1
        return np.arange(width) + (self._count - 1 << _COLUMN_BITS)

    def _counted(self, weights: Array) -> Array:
        self._weight_bytes += weights.nbytes
        if self._weight_bytes > MOST_WEIGHT_BYTES:
            raise Unsupported(f"its layers weigh more than {MOST_WEIGHT_BYTES >> 20} MiB")
        return weights


def _is_contiguous(places: Ints) -> bool:
    """Along the last dimension."""
    return bool((np.diff(places) == 1).all())


def _line_length(x: Ints) -> int:
    """The longest that cuts `x` evenly into lines, which either all count up or all repeat."""
    steps = np.diff(x)
    breaks = np.flatnonzero(steps != int(steps[:1].any())) + 1
    return int(np.gcd.reduce(breaks, initial=len(x)))
