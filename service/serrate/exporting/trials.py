"""The batches on which an export is compared with its model."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from serrate.batching.collate import row_capacity
from serrate.exporting import ExportError
from serrate.exporting.example import Example, Features, Lists, dotted
from serrate.exporting.torch_private import Path
from serrate.rows import Rows, with_lengths
from serrate.signature import DenseFeature, IdRange, Signature, SparseFeature
from serrate.wire.bounds import exact_range, from_zero, id_range

LARGE_ROWS = 300
LONGEST_LIST = 6


@dataclass(frozen=True)
class Trial:
    name: str
    features: Features  # for the eager model
    rows: Rows  # the same, for the export
    required: bool  # False where a model may well have no score to compare with, as for a maximum over no ids


class Trials:
    """Seeded, and within what `signature` says that the export takes."""

    def __init__(self, example: Example, signature: Signature) -> None:
        self._example, self._signature = example, signature
        self._random = torch.Generator().manual_seed(0)
        self._sparse = {_path_of(feature, example.features.sparse): feature for feature in signature.sparse}
        self._dense = {_path_of(feature, example.features.dense): feature for feature in signature.dense}

    def __iter__(self) -> Iterator[Trial]:
        large = min(LARGE_ROWS, row_capacity(self._signature) or LARGE_ROWS)
        given, rows = self._example.features, self._example.rows
        yield self._trial("the example", given.take(torch.arange(min(rows, large))), required=True)
        yield self._trial(
            f"the example repeated to {large} rows", given.take(torch.arange(large) % rows), required=True
        )
        yield self._made_up("one row with no ids", 1, 0, 0)
        yield self._made_up("rows with no ids", min(3, large), 0, 0)
        yield self._made_up("one row with one id in each list", 1, 1, 1)
        yield self._made_up("one row", 1, 2, LONGEST_LIST)
        yield self._made_up(f"{large} rows", large, 0, LONGEST_LIST)

    def _made_up(self, name: str, count: int, shortest: int, longest: int) -> Trial:
        features = self._example.features.take(self._below(self._example.rows, count))
        for path, sparse in self._sparse.items():
            lengths = (shortest + self._below(longest - shortest + 1, count)).clamp(
                sparse.min_length, sparse.max_length
            )
            features.sparse[path] = self._lists(sparse, self._example.features.sparse[path], lengths)
        for path, dense in self._dense.items():
            features.dense[path] = self._vary(dense, features.dense[path])
        return self._trial(name, features, required=False)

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
        for ids in filter(None, dict.fromkeys(feature.ranges)):
            columns = [column for column, own in enumerate(feature.ranges) if own == ids]
            rows[:, columns] = self._within(exact_range(ids, feature.dtype), len(like), len(columns)).to(like.dtype)
        return rows.reshape(like.shape)

    def _within(self, ids: IdRange, *shape: int) -> Tensor:
        least, most = from_zero(ids)
        return least + self._below(min(max(1, most - least + 1), 2**62), *shape)

    def _below(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(bound, shape, generator=self._random)

    def _fractions(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._random)

    def _trial(self, name: str, features: Features, required: bool) -> Trial:
        sparse = [features.sparse[path] for path in self._sparse]
        count = len(features)
        lengths = np.array([lists.lengths.numpy() for lists in sparse], np.int64).reshape(len(sparse), count)
        rows = with_lengths(self._signature, lengths.T)
        for column, lists in enumerate(sparse):
            at = rows.positions(rows.index[:, column])
            rows.values[at] = lists.values.numpy()
            if rows.weights is not None and lists.weights is not None:
                rows.weights[at] = lists.weights.float().numpy()
        rows.dense = tuple(as_array(features.dense[path]) for path in self._dense)
        return Trial(name, features, rows, required)


def as_array(tensor: Tensor) -> np.ndarray:
    """A copy. NumPy has no bfloat16, so that becomes float32."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()


def _path_of(feature: SparseFeature | DenseFeature, among: dict[Path, Lists] | dict[Path, Tensor]) -> Path:
    """A feature is named by the end of its path, or by more of it where that would be ambiguous."""
    for steps, joint in product(range(1, max(map(len, among), default=0) + 1), "._"):
        match [path for path in among if joint.join(path[-steps:]) == feature.name]:
            case [path]:
                return path
    raise ExportError(f"the export has a feature {feature.name!r} that is not one of {sorted(map(dotted, among))}")
