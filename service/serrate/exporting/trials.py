"""The batches on which an export is compared with its model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from serrate.core.bounds import Feature, exact_range, from_zero, id_range, ranges_of
from serrate.core.collate import row_capacity
from serrate.core.dense import DenseBlocks
from serrate.core.rows import Rows, with_lengths
from serrate.core.samples import Magnitudes, magnitudes_of, sample
from serrate.core.signature import DenseFeature, IdRange, Signature, SparseFeature
from serrate.exporting import ExportError
from serrate.exporting.example import Example, Features, Lists, dotted
from serrate.exporting.size_guards import BatchSize, Group, SizeGuard
from serrate.exporting.torch_private import Path

LARGE_ROWS = 300
LONGEST_LIST = 6
LONG_LIST = 100
PADDED_ROWS = STORED_ROWS = 8


class TrialKind(Enum):
    GIVEN = auto()  # The model and its export must both score it.
    USUAL = auto()  # The model may have no score, as for a maximum over no ids. If it has, the export must too.
    EDGE = auto()  # The server may also refuse it with a clear error. It must not give another score.


@dataclass(frozen=True)
class Trial:
    name: str
    features: Features  # for the eager model
    rows: Rows  # the same, for the export
    kind: TrialKind
    beyond: SizeGuard | None = None


class Pad(NamedTuple):
    name: str
    id: int | Callable[[IdRange], int]  # or the way to pick one from a range
    unranged: bool = False  # whether it also goes into numbers that have no range

    def id_for(self, ids: IdRange | None, dtype: str) -> int | None:
        """None where values of that range and dtype are left as they are."""
        if ids is None and (not self.unranged or (self.id and "float" in dtype)):
            return None
        held = exact_range(ids, dtype)
        own = self.id(held) if callable(self.id) else self.id
        return own if held.min <= own <= held.max else None

    def fill(self, values: Tensor, padding: Tensor, ids: IdRange | None, dtype: str) -> Tensor:
        """`values`, with the id where `padding` is and, if their range has another, nowhere else."""
        if (own := self.id_for(ids, dtype)) is None:
            return values
        if ids and ids.min < ids.max:
            values = values.masked_fill(values == own, own + 1 if own < exact_range(ids, dtype).max else own - 1)
        return values.masked_fill(padding, own)


class Trials:
    """Seeded, and within what `signature` says that the export takes."""

    def __init__(self, example: Example, signature: Signature, guards: Sequence[SizeGuard], ids: Sequence[int]) -> None:
        """`ids` are those that the model may treat apart, besides 0 and each table's ends."""
        self._example, self._signature, self._guards, self._ids = example, signature, guards, ids
        self._random = torch.Generator().manual_seed(0)
        self._sparse = {_path_of(feature, example.features.sparse): feature for feature in signature.sparse}
        self._dense = {_path_of(feature, example.features.dense): feature for feature in signature.dense}

    def __iter__(self) -> Iterator[Trial]:
        large = min(LARGE_ROWS, row_capacity(self._signature) or LARGE_ROWS)
        given, rows = self._example.features, self._example.rows
        for guard in self._guards:  # first, since a failure here has a line to blame
            yield self._trial(str(guard.inside), self._of_size(guard.inside), TrialKind.EDGE)
            yield replace(self._trial(str(guard.outside), self._of_size(guard.outside), TrialKind.EDGE), beyond=guard)
        yield self._trial("the example", given.take(torch.arange(min(rows, large))), TrialKind.GIVEN)
        yield self._trial(
            f"the example repeated to {large} rows", given.take(torch.arange(large) % rows), TrialKind.GIVEN
        )
        for name, count, shortest, longest in (
            ("one row with no ids", 1, 0, 0),
            ("rows with no ids", min(3, large), 0, 0),
            ("one row with one id in each list", 1, 1, 1),
            ("one row", 1, 2, LONGEST_LIST),
            (f"{large} rows", large, 0, LONGEST_LIST),
        ):
            yield self._trial(name, self._made_up(count, shortest, longest), TrialKind.USUAL)
        yield self._trial("long lists", self._made_up(min(3, large), LONG_LIST // 2, LONG_LIST), TrialKind.EDGE)
        yield from self._padded(min(PADDED_ROWS, large))

    def names_of(self, group: Group) -> tuple[str, ...]:
        return tuple(self._sparse[path].name for path in group)

    def magnitudes(self) -> Magnitudes:
        given = {feature.name: self._example.features.dense[path] for path, feature in self._dense.items()}
        return {name: magnitudes_of(as_array(own.reshape(len(own), -1))) for name, own in given.items() if own.numel()}

    def to_store(self) -> Iterator[Trial]:
        """These owe nothing to the example, which may be somebody's data."""
        rng, most = np.random.default_rng(0), row_capacity(self._signature) or STORED_ROWS
        for count, longest in ((1, LONGEST_LIST), (min(2, most), 0), (min(STORED_ROWS, most), LONGEST_LIST)):
            rows = sample(self._signature, rng, count, longest)
            features = self._example.features.take(torch.zeros(len(rows), dtype=torch.int64))
            for path, bags in zip(self._sparse, rows.index.T, strict=True):
                like, at = features.sparse[path], rows.positions(bags)
                weights = None if like.weights is None else _like(like.weights, rng.uniform(0.5, 1.5, len(at)))
                lengths = _like(like.lengths, rows.lengths[bags])
                features.sparse[path] = Lists(_like(like.values, rows.values[at]), weights, lengths)
            for path, array in zip(self._dense, rows.dense, strict=True):
                features.dense[path] = _like(features.dense[path], array)
            yield self._trial(f"{len(rows)} made-up rows", features, TrialKind.EDGE)

    def _made_up(self, count: int, shortest: int, longest: int, lengths: dict[Path, Tensor] | None = None) -> Features:
        features = self._example.features.take(self._below(self._example.rows, count))
        for path, sparse in self._sparse.items():
            own = (lengths or {}).get(path, shortest + self._below(longest - shortest + 1, count))
            own = own.clamp(sparse.min_length, sparse.max_length)
            features.sparse[path] = self._lists(sparse, self._example.features.sparse[path], own)
        for path, dense in self._dense.items():
            features.dense[path] = self._vary(dense, features.dense[path])
        return features

    def _of_size(self, size: BatchSize) -> Features:
        """Its ids are spread evenly over the lists that share a tensor."""
        rows = size.rows or min(LARGE_ROWS, max(PADDED_ROWS, max(size.ids.values()) // LONGEST_LIST))
        lengths: dict[Path, Tensor] = {}
        for group, count in size.ids.items():
            each, spare = divmod(count, lists := len(group) * rows)
            lengths |= zip(group, (each + (torch.arange(lists) < spare)).view(-1, rows), strict=True)
        return self._made_up(rows, 1, LONGEST_LIST, lengths)

    def _padded(self, count: int) -> Iterator[Trial]:
        """Lists and rows that end or begin in a run of one id, which is also how they come to repeat it.

        A number that has no range may be a mask or a length, or one that the model fails on, so it is tried both ways.
        """
        pads = [Pad(f"id {id}", id, unranged) for id in dict.fromkeys((0, 1, *self._ids)) for unranged in (False, True)]
        pads += [Pad("each table's first id", min), Pad("each table's last id", max)]
        features: list[Feature] = [*self._sparse.values(), *self._dense.values()]
        kinds = {(ids, feature.dtype) for feature in features for ids in ranges_of(feature)}
        distinct = {tuple(pad.id_for(*kind) for kind in kinds): pad for pad in reversed(pads)}
        distinct.pop((None,) * len(kinds), None)
        for pad, side in product(sorted(distinct.values(), key=pads.index), ("right", "left")):
            batch = self._made_up(count, 2, LONGEST_LIST)
            for path, sparse in self._sparse.items():
                values, _, lengths = batch.sparse[path]
                values[:] = pad.fill(values, _padding(lengths.long(), side), ranges_of(sparse)[0], sparse.dtype)
            for path, dense in self._dense.items():
                width = math.prod(dense.shape)
                rows = batch.dense[path].reshape(count, width).clone()
                padding = _padding(torch.full((count,), width), side).view(count, width)
                for ids, columns in _columns_by_range(dense).items():
                    rows[:, columns] = pad.fill(rows[:, columns], padding[:, columns], ids, dense.dtype)
                batch.dense[path] = rows.view(count, *dense.shape)
            yield self._trial(f"rows padded on the {side} with {pad.name}", batch, TrialKind.EDGE)
            shortest = batch.take(torch.tensor([count // 2 - 1]))  # with no full row beside it
            yield self._trial(f"one row padded on the {side} with {pad.name}", shortest, TrialKind.EDGE)

    def _lists(self, feature: SparseFeature, like: Lists, lengths: Tensor) -> Lists:
        count = int(lengths.sum())
        if feature.ids is not None:
            values = self._within(id_range(feature), count)
        elif len(like.values):  # Nothing says which ids the model takes, but it took the example's.
            values = like.values[self._below(len(like.values), count)]
        else:
            values = torch.zeros(count)
        weights = None if like.weights is None else (0.5 + self._fractions(count)).to(like.weights.dtype)
        return Lists(values.to(like.values.dtype), weights, lengths.to(like.lengths.dtype))

    def _vary(self, feature: DenseFeature, like: Tensor) -> Tensor:
        values = like
        if like.is_floating_point():  # Numbers keep their sign and scale. Zeros would hide whatever they multiply.
            values = (like.where(like != 0, 1) * (0.5 + self._fractions(*like.shape) / 2)).to(like.dtype)
        if not feature.ranges:
            return values
        rows = values.reshape(len(like), len(feature.ranges)).clone()
        for ids, columns in _columns_by_range(feature).items():
            if ids:
                rows[:, columns] = self._within(exact_range(ids, feature.dtype), len(like), len(columns)).to(like.dtype)
        return rows.reshape(like.shape)

    def _within(self, ids: IdRange, *shape: int) -> Tensor:
        least, most = from_zero(ids)
        return least + self._below(min(max(1, most - least + 1), 2**62), *shape)

    def _below(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(bound, shape, generator=self._random)

    def _fractions(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._random)

    def _trial(self, name: str, features: Features, kind: TrialKind) -> Trial:
        sparse = [features.sparse[path] for path in self._sparse]
        count = len(features)
        lengths = np.array([lists.lengths.numpy() for lists in sparse], np.int64).reshape(len(sparse), count)
        rows = with_lengths(self._signature, lengths.T)
        for column, lists in enumerate(sparse):
            at = rows.positions(rows.index[:, column])
            rows.values[at] = lists.values.numpy()
            if rows.weights is not None and lists.weights is not None:
                rows.weights[at] = lists.weights.float().numpy()
        rows.dense = DenseBlocks.of([as_array(features.dense[path]) for path in self._dense])
        return Trial(name, features, rows, kind)


def as_array(tensor: Tensor) -> np.ndarray:
    """A copy. NumPy has no bfloat16, so that becomes float32."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()


def _like(like: Tensor, array: np.ndarray) -> Tensor:
    return torch.tensor(array).to(like.dtype)


def _columns_by_range(feature: DenseFeature) -> dict[IdRange | None, list[int]]:
    columns: dict[IdRange | None, list[int]] = {}
    for column, ids in enumerate(ranges_of(feature)):
        columns.setdefault(ids, []).append(column)
    return columns


def _padding(lengths: Tensor, side: str) -> Tensor:
    """(ids,): which are padding, in lists of those `lengths`. Only a list of one is ever all padding."""
    shares = torch.arange(len(lengths)) % 4 / 4
    counts = torch.minimum((lengths * shares).ceil().long(), (lengths - 1).clamp(min=1)).repeat_interleave(lengths)
    starts, ends = (at.repeat_interleave(lengths) for at in (lengths.cumsum(0) - lengths, lengths.cumsum(0)))
    places = torch.arange(len(counts))
    return places >= ends - counts if side == "right" else places < starts + counts


def _path_of(feature: SparseFeature | DenseFeature, among: dict[Path, Lists] | dict[Path, Tensor]) -> Path:
    """A feature is named by the end of its path, or by more of it where that would be ambiguous."""
    names = feature.name, f"{feature.name}_"  # Merlin puts two underscores before `values`
    for name, steps, joint in product(names, range(1, max(map(len, among), default=0) + 1), "._"):
        match [path for path in among if joint.join(path[-steps:]) == name]:
            case [path]:
                return path
    raise ExportError(f"the export has a feature {feature.name!r} that is not one of {sorted(map(dotted, among))}")
