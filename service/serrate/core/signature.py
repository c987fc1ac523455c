"""What a model takes and gives. Plain data: no torch, no HTTP."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class IdRange(NamedTuple):
    """Both ends are included."""

    min: int
    max: int


@dataclass(frozen=True)
class SparseFeature:
    """A list of ids per row, perhaps with a weight for each."""

    name: str
    ids: int | None = None
    """Ids run from `min_id` to `ids - 1`. None where any value of `dtype` goes."""
    weighted: bool = False
    dtype: str = "int64"
    min_length: int = 0
    max_length: int | None = None
    kjt: str | None = None
    """The KeyedJaggedTensor argument that holds the feature, if one does."""
    key: str | None = None
    """Its key there, which is `name` unless two arguments use the same one."""
    pooled_once: bool = False
    """Whether a bag costs one lookup however many rows point to it."""
    min_id: int = 0
    """Other than 0 where the model adds a constant to its ids, or indexes from the end."""


@dataclass(frozen=True)
class Width:
    """The sizes that an export allows for a row's first dimension: from `min` to `max`, in steps of `step`."""

    symbol: str
    """In a batch, the features that share it are all the same number of steps above their `min`."""
    min: int
    max: int | None = None
    step: int = 1

    def after(self, steps: int) -> int:
        return self.min + steps * self.step

    def steps_to(self, length: int) -> int:
        """To the least width that holds that many items."""
        return max(0, -((self.min - length) // self.step))


@dataclass(frozen=True)
class DenseFeature:
    """A tensor of one shape per row."""

    name: str
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    """A NumPy name, or `bfloat16`."""
    ids: int | None = None
    """Set where all the values are integer ids: they then run from `min_id` to `ids - 1`, within their `columns`."""
    min_id: int = 0
    columns: tuple[IdRange | None, ...] = ()
    """The range of each value in a flattened row, where `ids` does not say it all. None is a column of plain numbers.

    In a float feature the range holds for a value with its fraction cut off, as the model's cast does.
    """
    positional: bool = False
    """Some value with a range is no id, but a length or a position within the row's own data."""
    width: Width | None = None
    """Set where a batch may have another `shape[0]` than this one, the example's."""
    fields: tuple[IdRange | None, ...] = ()
    """Where columns share a table by their offsets, each one's own ids. An `ids` rule takes their place."""

    @cached_property
    def period(self) -> int:
        """After how many values the `ranges` repeat: a row's or, where the width is free, an item's."""
        return math.prod(self.shape[1:] if self.width else self.shape)

    @cached_property
    def array_dtype(self) -> np.dtype[np.generic]:
        """NumPy has no bfloat16, so that travels as float32."""
        return np.dtype("float32" if self.dtype == "bfloat16" else self.dtype)

    @cached_property
    def ranges(self) -> tuple[IdRange | None, ...]:
        """The range of each value in a flattened row. Empty where none of them is an id."""
        if self.columns or self.ids is None:
            return self.columns
        return (IdRange(self.min_id, self.ids - 1),) * math.prod(self.shape)

    def with_ranges(self, ranges: Sequence[IdRange | None]) -> Self:
        """The same feature with these `ranges`, stated in the shortest way."""
        known = [each for each in ranges if each]
        if not known or len(known) < len(ranges) or self.array_dtype.kind == "f":
            return replace(self, ids=None, min_id=0, columns=tuple(ranges) if known else ())
        lows, highs = zip(*known, strict=True)
        return replace(self, ids=max(highs) + 1, min_id=min(lows), columns=tuple(known) if len(set(known)) > 1 else ())

    def at_width(self, width: int) -> Self:
        """A feature whose width is free, as one that has only that width."""
        fixed = replace(self, shape=(width, *self.shape[1:]), width=None)
        return fixed.with_ranges(self.ranges[: self.period] * width)


@dataclass(frozen=True)
class Output:
    name: str
    shape: tuple[int, ...] = ()
    """The shape of a row's entry, or of each item in it where the output is jagged. -1 follows a free width."""
    dtype: str = "float32"
    jagged: bool = False


@dataclass(frozen=True)
class IdCount:
    """A bound that the export puts on the number of ids in one argument, over a whole batch."""

    argument: str
    features: tuple[int, ...]
    """Positions in `Signature.sparse`."""
    min: int = 0
    max: int | None = None


@dataclass(frozen=True)
class RequestLimit:
    """The most that one request may have, however it is split: beyond it, the model's code takes another branch."""

    features: tuple[str, ...]
    """The sparse features whose ids count together. With none, the rows count."""
    max: int


@dataclass(frozen=True)
class Shapes:
    """The batches that a model takes."""

    min_rows: int = 1
    max_rows: int | None = None
    id_counts: tuple[IdCount, ...] = ()
    rows_independent: bool = True
    """False unless each row's score is proved to be its own: requests then run alone, unpadded and unsplit."""
    request_limits: tuple[RequestLimit, ...] = ()

    def nearest(self, rows: int) -> int:
        """The batch size nearest to `rows` that the model takes."""
        return max(self.min_rows, min(rows, self.max_rows or rows))


@dataclass(frozen=True)
class Signature:
    sparse: tuple[SparseFeature, ...] = ()
    dense: tuple[DenseFeature, ...] = ()
    outputs: tuple[Output, ...] = ()
    shapes: Shapes = field(default_factory=Shapes)

    @cached_property
    def features(self) -> dict[str, SparseFeature | DenseFeature]:
        """By name."""
        named: list[SparseFeature | DenseFeature] = [*self.sparse, *self.dense]
        return {f.name: f for f in named}

    def stored_as(self, name: str) -> SparseFeature | DenseFeature | None:
        """The feature that a rules file or an items file means. Format 1 of both may call Merlin's `item` `item_`."""
        short = self.features.get(name.removesuffix("_"))
        return self.features.get(name) or (short if isinstance(short, SparseFeature) and not short.kjt else None)

    @cached_property
    def free_widths(self) -> tuple[int, ...]:
        """The positions in `dense` of the features whose width is free."""
        return tuple(at for at, feature in enumerate(self.dense) if feature.width)

    def at_widths(self, width_of: Callable[[DenseFeature], int]) -> Self:
        """With each free width fixed."""
        return replace(self, dense=tuple(f.at_width(width_of(f)) if f.width else f for f in self.dense))

    @cached_property
    def weighted(self) -> bool:
        return any(feature.weighted for feature in self.sparse)

    @cached_property
    def expanded(self) -> NDArray[np.bool_] | None:
        """(features,): whose bags are copied out for every row that points to them. None if nobody's are."""
        mask = np.array([not feature.pooled_once for feature in self.sparse], dtype=np.bool_)
        return mask if mask.any() else None
