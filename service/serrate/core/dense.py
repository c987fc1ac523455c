"""A batch's dense features. Many models have dozens of one number each, which cost too much as an array apiece."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

_OWN_BLOCK = "*"


class Layout:
    """Where each feature lies. Those of one number share a block for each dtype, and the others have one each."""

    def __init__(self, key: str) -> None:
        self.key = key
        """Names it in another process."""
        self.places: list[tuple[int, int | None]] = []
        """A block, and a column where the block is shared."""
        self.members: list[list[int]] = []
        """Each block's features."""
        self.views: list[Any] = []
        numbers: dict[str | int, int] = {}
        for at, word in enumerate(key.split()):
            dtype, _, rank = word.partition(":")
            block = numbers.setdefault(at if word == _OWN_BLOCK else dtype, len(numbers))
            self.members += [[]] * (block == len(self.members))
            column = len(self.members[block])
            self.members[block].append(at)
            self.places.append((block, None if word == _OWN_BLOCK else column))
            self.views.append({"": ..., "0": np.s_[:, column], "1": np.s_[:, column : column + 1]}[rank])

    def __reduce__(self) -> tuple[Any, ...]:
        """Caches go by a layout's identity, so each process has one of each."""
        return layout_named, (self.key,)


@cache
def layout_named(key: str) -> Layout:
    return Layout(key)


def layout_of(features: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]) -> Layout:
    """For each feature, the shape of a row and the dtype."""
    words = [f"{dtype.str}:{len(shape)}" if shape in ((), (1,)) else _OWN_BLOCK for shape, dtype in features]
    return layout_named(" ".join(words))


class DenseBlocks:
    """Reads as an array of (rows, *shape) for each feature, in the order of `Signature.dense`."""

    __slots__ = ("blocks", "layout")

    def __init__(self, blocks: Sequence[Array], layout: Layout) -> None:
        self.blocks, self.layout = blocks, layout

    @classmethod
    def of(cls, arrays: Sequence[Array], layout: Layout | None = None) -> Self:
        layout = layout or layout_of([(array.shape[1:], array.dtype) for array in arrays])
        blocks = [
            arrays[own[0]] if layout.places[own[0]][1] is None else np.column_stack([arrays[at] for at in own])
            for own in layout.members
        ]
        return cls(blocks, layout)

    def __getitem__(self, feature: int) -> Array:
        view: Array = self.blocks[self.layout.places[feature][0]][self.layout.views[feature]]
        return view

    def __len__(self) -> int:
        return len(self.layout.places)

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def map(self, change: Callable[[Array], Array]) -> "DenseBlocks":
        """`change` may pick or repeat rows."""
        return DenseBlocks(list(map(change, self.blocks)), self.layout)


def with_blocks(dense: DenseBlocks, more: Sequence[Array]) -> DenseBlocks:
    """With further features after its own."""
    return DenseBlocks([*dense.blocks, *more], layout_named(dense.layout.key + f" {_OWN_BLOCK}" * len(more)))


class ColumnPicker:
    """Picks columns, each a feature and a position in its flattened row, with one slice for each run of neighbours."""

    def __init__(self, columns: Sequence[tuple[int, int]]) -> None:
        self._columns = columns
        self._runs: dict[Layout, list[tuple[int, slice | Array]]] = {}

    def __call__(self, dense: DenseBlocks) -> list[Array]:
        """Matrices that, side by side, hold the columns in order."""
        if (runs := self._runs.get(dense.layout)) is None:
            by_block = groupby(self.places(dense.layout), lambda place: place[0])
            runs = self._runs[dense.layout] = [(at, _as_slice([column for _, column in run])) for at, run in by_block]
        blocks = dense.blocks
        return [
            (block if (block := blocks[at]).ndim == 2 else block.reshape(len(block), -1))[:, own] for at, own in runs
        ]

    def places(self, layout: Layout) -> list[tuple[int, int]]:
        """Each column's block, and its position in a flattened row of that."""
        return [(layout.places[at][0], (layout.places[at][1] or 0) + column) for at, column in self._columns]


def _as_slice(columns: list[int]) -> slice | Array:
    return slice(columns[0], columns[-1] + 1) if (np.diff(columns) == 1).all() else np.array(columns)
