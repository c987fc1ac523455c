"""The fused lookup: one `embedding_bag` call for all the tables that share a matrix and a pooling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from serrate.engine.matrices import Matrix
from serrate.rows import Array, Rows, offsets_of, ranges


@dataclass(frozen=True, eq=False)
class Slot:
    """One feature, looked up in one table."""

    feature: int  # its position in `Signature.sparse`
    first_row: int  # of the table, in the matrix
    position_weights: Array | None = None  # (longest list,)
    modulus: int = 0  # where the model takes the remainder of each id first


@dataclass(frozen=True, eq=False)
class Pool:
    """What one call looks up. Its result is (rows, slots x width), slot after slot. No feature has two slots."""

    matrix: Matrix
    mode: int  # as `embedding_bag` numbers them: sum, mean, max
    weighted: bool  # by position where the slots have such weights, or else by the request's
    slots: tuple[Slot, ...]  # all have a modulus, or none

    @property
    def width(self) -> int:
        return self.matrix.width * len(self.slots)


class Lookup:
    """Pools each distinct bag once, and then gives every row its bags with one gather."""

    def __init__(self, pool: Pool, features: int) -> None:
        self._pool, self._width = pool, pool.width
        self._matrix = pool.matrix
        columns = [slot.feature for slot in pool.slots]
        self._columns = slice(None) if columns == list(range(features)) else np.array(columns)
        self._reads = None if len(columns) == features else np.isin(np.arange(features), columns)
        self._first_rows = np.zeros(features, np.int64)
        self._first_rows[columns] = [slot.first_row for slot in pool.slots]
        self._moduli = None
        if pool.slots[0].modulus:
            self._moduli = np.ones(features, np.int64)
            self._moduli[columns] = [slot.modulus for slot in pool.slots]
        by_position = [slot.position_weights for slot in pool.slots if slot.position_weights is not None]
        self._position_weights = np.concatenate(by_position) if by_position else None
        self._first_weights = np.zeros(features, np.int64)
        if by_position:
            self._first_weights[columns] = offsets_of(np.array([len(weights) for weights in by_position]))[:-1]

    def plan(self, rows: Rows) -> list[Array]:
        """The host's share: matrix rows (ids,), offsets (bags + 1,), bags (rows x slots,), perhaps weights (ids,)."""
        values, weights, lengths, features = rows.values, rows.weights, rows.lengths, rows.features
        index = rows.index[:, self._columns]
        if self._reads is not None:
            read = self._reads[features]
            kept = read.repeat(lengths)
            values, lengths, features = values[kept], lengths[read], features[read]
            weights = weights[kept] if weights is not None and self._pool.weighted else None
            index = (read.cumsum() - 1)[index]
        if self._moduli is not None:
            values = values % self._moduli[features].repeat(lengths)
        arrays: list[Array] = [
            values + self._first_rows[features].repeat(lengths),
            offsets_of(lengths),
            index.flatten(),
        ]
        if self._position_weights is not None:
            arrays.append(self._position_weights[ranges(self._first_weights[features], lengths)])
        elif self._pool.weighted:
            arrays.append(np.array(weights))
        return arrays

    def pool(self, planned: Iterator[Tensor]) -> Tensor:
        """The device's share. Takes as many tensors from `planned` as `plan` made."""
        ids, offsets, index = next(planned), next(planned), next(planned)
        bags = self._matrix.pool(ids, offsets, next(planned) if self._pool.weighted else None, self._pool.mode)
        return bags.index_select(0, index).view(-1, self._width)


class Lookups:
    """All of a program's. Pools that share a matrix share its one copy on the device too."""

    def __init__(self, pools: Sequence[Pool], features: int, device: torch.device) -> None:
        moved = {matrix: matrix.to(device) for matrix in {pool.matrix for pool in pools}}
        self._lookups = [Lookup(replace(pool, matrix=moved[pool.matrix]), features) for pool in pools]

    def plan(self, rows: Rows) -> list[Array]:
        return [array for lookup in self._lookups for array in lookup.plan(rows)]

    def pool(self, planned: Iterator[Tensor]) -> list[Tensor]:
        """Each pool's result. Takes as many tensors from `planned` as `plan` made."""
        return [lookup.pool(planned) for lookup in self._lookups]
