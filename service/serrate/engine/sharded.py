"""The lookup where matrices are spread over shards: each pools the ids that it holds, and the parts are combined."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from serrate.engine.lookup import Lookup, Lookups, Pool
from serrate.engine.matrices import MAX, MEAN, SUM, Matrix
from serrate.rows import Array, Ints


class Order(NamedTuple):
    """What one pool asks of one shard. No bag is empty."""

    matrix: int  # its number on every shard
    mode: int  # sum or max: only the caller knows a bag's whole length
    ids: Ints  # (ids,) rows of the shard's own matrix
    offsets: Ints  # (bags + 1,)
    weights: Array | None  # (ids,)


class Shards(Protocol):
    def pool(self, orders: Sequence[Sequence[Order]]) -> Sequence[Sequence[Array]]:
        """`fill` on all shards at once, with a call at most to each. Raises `NotReady` while one is away."""


class Directory(NamedTuple):
    """Where one matrix's rows are. Each array is (parts,), in the order of `first_rows`."""

    matrix: int
    first_rows: Ints  # in the whole matrix
    shards: Ints
    shifts: Ints  # from a row of the whole matrix to that of the shard's


def fill(orders: Sequence[Order], matrices: Mapping[int, Tensor]) -> list[Array]:
    """A shard's work: (bags, width) for each order, in at least single precision so that the sum is rounded once."""
    results = []
    for order in orders:
        data, ids, offsets = matrices[order.matrix], torch.tensor(order.ids), torch.tensor(order.offsets)
        weights = None if order.weights is None else torch.tensor(order.weights).to(data.dtype)
        if data.dtype.itemsize < 4:
            data, ids = data[ids].float(), torch.arange(len(ids))
        results.append(Matrix(data, data.shape[1], data.dtype).pool(ids, offsets, weights, order.mode).numpy())
    return results


class ShardedLookups(Lookups):
    """It works on the host, and blocks until the shards have answered."""

    def __init__(
        self, pools: Sequence[Pool], features: int, directories: Mapping[Matrix, Directory], shards: Shards, count: int
    ) -> None:
        self._lookups = [Lookup(pool, features) for pool in pools]
        self._pools, self._directories = pools, [directories[pool.matrix] for pool in pools]
        self._shards, self._count = shards, count

    def pool(self, planned: Iterator[Tensor]) -> list[Tensor]:
        orders: list[list[Order]] = [[] for _ in range(self._count)]
        waiting = []
        for pool, directory in zip(self._pools, self._directories, strict=True):
            ids, offsets, index = next(planned).numpy(), next(planned).numpy(), next(planned)
            weights, lengths, asked = next(planned).numpy() if pool.weighted else None, np.diff(offsets), []
            for shard, bags, order in _split(directory, pool.mode, ids, lengths, weights):
                orders[shard].append(order)
                asked.append((shard, bags))
            waiting.append((pool, lengths, index, asked))
        answers = [iter(answer) for answer in self._shards.pool(orders)]
        return [
            _combine(pool, lengths, [(bags, next(answers[shard])) for shard, bags in asked])
            .index_select(0, index)
            .view(-1, pool.width)
            for pool, lengths, index, asked in waiting
        ]


def _split(
    directory: Directory, mode: int, ids: Ints, lengths: Ints, weights: Array | None
) -> Iterator[tuple[int, Ints, Order]]:
    """Each shard that holds some of the ids, the bags that those are in, and its order."""
    parts = directory.first_rows.searchsorted(ids, "right") - 1
    shards, rows = directory.shards[parts], ids + directory.shifts[parts]
    bag_of_id = np.arange(len(lengths)).repeat(lengths)
    for shard in np.flatnonzero(np.bincount(shards)).tolist():
        own = np.flatnonzero(shards == shard)
        bags = bag_of_id[own]
        offsets = np.concatenate([[0], np.flatnonzero(bags[1:] != bags[:-1]) + 1, [len(own)]])
        scales = None if weights is None else weights[own]
        yield (
            shard,
            bags[offsets[:-1]],
            Order(directory.matrix, MAX if mode == MAX else SUM, rows[own], offsets, scales),
        )


def _combine(pool: Pool, lengths: Ints, parts: Sequence[tuple[Ints, Array]]) -> Tensor:
    """(bags, width), from each shard's bags and its vectors for them."""
    dtype = np.float64 if pool.matrix.dtype is torch.float64 else np.float32
    pooled = np.zeros((len(lengths), pool.matrix.width), dtype)
    if pool.mode == MAX:
        pooled[lengths > 0] = -np.inf
    with np.errstate(all="ignore"):  # a table may hold infinities, about which torch is silent too
        for bags, vectors in parts:
            pooled[bags] = (np.maximum if pool.mode == MAX else np.add)(pooled[bags], vectors)
        if pool.mode == MEAN:
            pooled /= np.maximum(lengths, 1)[:, None].astype(dtype)
    return torch.from_numpy(pooled).to(pool.matrix.dtype)
