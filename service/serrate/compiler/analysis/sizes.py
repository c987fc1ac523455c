"""Sizes that vary with the batch, as linear forms in its number of rows and each feature's number of ids."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from serrate.core.signature import Signature
from serrate.graph.values import ROW, Axis

_ROWS = -1  # the other variables are positions in `Signature.sparse`


@dataclass(frozen=True)
class Size:
    constant: int = 0
    terms: tuple[tuple[int, int], ...] = ()
    """Variables in order, each with a factor other than 0."""

    def __add__(self, other: "Size") -> "Size":
        return total([self, other])

    def __sub__(self, other: "Size") -> "Size":
        return self + other * -1

    def __mul__(self, factor: int) -> "Size":
        return Size(self.constant * factor, tuple((at, own * factor) for at, own in self.terms if factor))

    def divided(self, divisor: int) -> "Size | None":
        """Rounded down, where that is linear too."""
        if divisor < 1 or any(factor % divisor for _, factor in self.terms):
            return None
        return Size(self.constant // divisor, tuple((at, factor // divisor) for at, factor in self.terms))

    @property
    def rows(self) -> int:
        return dict(self.terms).get(_ROWS, 0)

    @property
    def lists(self) -> dict[int, int]:
        return {at: factor for at, factor in self.terms if at != _ROWS}

    def given(self, each: int) -> int:
        """With that many rows, and that many ids in every feature."""
        return self.constant + each * sum(factor for _, factor in self.terms)


ZERO, ONE, ROWS = Size(), Size(1), Size(0, ((_ROWS, 1),))


def total(sizes: Iterable[Size]) -> Size:
    constant, factors = 0, Counter[int]()
    for size in sizes:
        constant += size.constant
        for at, factor in size.terms:
            factors[at] += factor
    return Size(constant, tuple(sorted((at, factor) for at, factor in factors.items() if factor)))


class OneIdPerRow(Exception):
    """The model lines a feature's ids up with the rows, which is right only if each row has exactly one."""

    def __init__(self, feature: int) -> None:
        self.feature = feature


class Batches:
    """What holds for every batch that a model takes. `rows` and `ids`, by feature, are those of the example."""

    def __init__(self, signature: Signature, rows: int, ids: list[int]) -> None:
        self.rows, self._ids = rows, ids
        self.fixed = signature.shapes.min_rows == signature.shapes.max_rows
        self._single = {at for at, f in enumerate(signature.sparse) if f.min_length == f.max_length == 1}
        self._edges: dict[tuple[tuple[Size, ...], int], dict[Size, int]] = {}
        self._bounds = signature.shapes.id_counts
        self._totals = {}  # where the export fixes a number of ids, one feature's follows from the others'
        for bound in signature.shapes.id_counts:
            if bound.min == bound.max and (free := set(bound.features) - self._single):
                self._totals[max(free)] = Size(bound.min) - self.ids_in(set(bound.features) - {max(free)})

    def ids_in(self, features: Iterable[int]) -> Size:
        return total(ROWS if at in self._single else Size(0, ((at, 1),)) for at in features)

    def axis_of(self, features: tuple[int, ...]) -> Axis:
        """For an entry per id of these features."""
        return ROW if len(features) == 1 and features[0] in self._single else Axis("id", lists=features)

    def extent(self, axis: Axis) -> Size | None:
        """The size of the dimension that varies."""
        if not axis.batched or axis.mask:
            return None
        return (ROWS if axis.kind == "row" else self.ids_in(axis.lists)) * (axis.outer * axis.inner)

    def as_position(self, size: Size) -> Size:
        """Equal for sizes that are the same in every batch. A fixed export states such sizes as plain numbers."""
        for at, factor in size.lists.items() if self._totals else ():
            if at in self._totals:
                size += (self._totals[at] - Size(0, ((at, 1),))) * factor
        return size + (Size(self.rows) - ROWS) * size.rows if self.fixed else size

    def edges(self, blocks: tuple[Size, ...], scale: int) -> dict[Size, int]:
        """From the position at which each of these blocks starts, or the last one ends, to its number."""
        if (blocks, scale) not in self._edges:
            starts = enumerate(accumulate(blocks, initial=ZERO))
            self._edges[blocks, scale] = {self.as_position(start * scale): at for at, start in starts}
        return self._edges[blocks, scale]

    def same(self, first: Size | None, second: Size | None) -> bool:
        return first is not None and second is not None and self.as_position(first - second) == ZERO

    def least(self, size: Size) -> int | None:
        """A lower bound for a size, where the export's limit on an argument's ids gives one."""
        for bound in self._bounds:
            if bound.max is not None and size.rows >= 0 and size.lists.keys() <= set(bound.features):
                return size.constant + min([0, *size.lists.values()]) * bound.max
        return None

    def require_one_per_row(self, axis: Axis) -> None:
        """`axis` has met the rows. Raises `OneIdPerRow` where that would explain it."""
        if axis.kind == "id" and len(axis.lists) == 1 and not axis.mask and self._ids[axis.lists[0]] == self.rows:
            raise OneIdPerRow(axis.lists[0])
