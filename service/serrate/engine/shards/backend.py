"""The back end for sharded lookups: each shard pools the ids that it holds, and the parts are combined."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, fx

from serrate.core.rows import Array, Ints
from serrate.engine.backends import Kernel
from serrate.engine.backends.bags import MatrixRead, reader
from serrate.engine.stage import Stage
from serrate.graph.lookup import LookupGroup, group_of, lookup
from serrate.graph.tables.matrices import Matrix
from serrate.graph.tables.table import Pooling, TableKind


class Order(NamedTuple):
    """What one group of lookups asks of one shard. No bag is empty."""

    matrix: int  # its number on every shard
    pooling: Pooling  # sum or max: only the caller knows a bag's whole length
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


def fill(orders: Sequence[Order], matrices: Mapping[int, Matrix]) -> list[Array]:
    """A shard's work: (bags, width) for each order, in at least single precision so that the sum is rounded once."""
    results = []
    for order in orders:
        matrix, ids, offsets = matrices[order.matrix], torch.tensor(order.ids), torch.tensor(order.offsets)
        weights = None if order.weights is None else torch.tensor(order.weights).to(getattr(torch, matrix.kind.dtype))
        if "16" in matrix.kind.dtype:
            matrix, ids = (
                Matrix(matrix.take(ids).float(), matrix.kind._replace(dtype="float32")),
                torch.arange(len(ids)),
            )
        results.append(matrix.pool(ids, offsets, weights, order.pooling).numpy())
    return results


class ShardedBackend:
    """It takes only lookups, works on the host, and blocks until the shards have answered."""

    name = "sharded"

    def __init__(
        self, directories: Mapping[TableKind, Directory], first_rows: Mapping[str, int], shards: Shards, count: int
    ) -> None:
        self._directories, self._first_rows, self._shards, self._count = directories, first_rows, shards, count

    def refusal(self, node: fx.Node) -> str | None:
        return None if node.target is lookup else "it takes only lookups"

    def compile(self, stage: Stage) -> Kernel:
        groups = list(map(group_of, stage.nodes))
        readers = [reader(group, stage.program, self._first_rows) for group in groups]
        return Kernel(partial(self._run, groups), lambda rows: [read(rows) for read in readers], on_host=True)

    def _run(self, groups: Sequence[LookupGroup], *reads: MatrixRead) -> list[Tensor]:
        """With one round of calls for all the groups."""
        orders: list[list[Order]] = [[] for _ in range(self._count)]
        waiting = []
        for group, read in zip(groups, reads, strict=True):
            first, asked = group.lookups[0], []
            lengths = np.ones(len(read.ids), np.int64) if read.offsets is None else np.diff(read.offsets)
            directory = self._directories[first.table.kind]
            for shard, bags, order in _split(directory, first.pooling, read.ids, lengths, read.weights):
                orders[shard].append(order)
                asked.append((shard, bags))
            waiting.append((group, lengths, read.bags, asked))
        answers, results = [iter(answer) for answer in self._shards.pool(orders)], []
        for group, lengths, index, asked in waiting:
            vectors = _combine(group, lengths, [(bags, next(answers[shard])) for shard, bags in asked])
            results.append((vectors if index is None else vectors[index]).view(-1, group.width))
        return results


def _split(
    directory: Directory, pooling: Pooling, ids: Ints, lengths: Ints, weights: Array | None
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
            Order(directory.matrix, "max" if pooling == "max" else "sum", rows[own], offsets, scales),
        )


def _combine(group: LookupGroup, lengths: Ints, parts: Sequence[tuple[Ints, Array]]) -> Tensor:
    """(bags, width), from each shard's bags and its vectors for them."""
    table, pooling = group.lookups[0].table, group.lookups[0].pooling
    dtype = np.float64 if table.dtype == "float64" else np.float32
    pooled = np.zeros((len(lengths), table.width), dtype)
    if pooling == "max":
        pooled[lengths > 0] = -np.inf
    with np.errstate(all="ignore"):  # a table may hold infinities, about which torch is silent too
        for bags, vectors in parts:
            pooled[bags] = (np.maximum if pooling == "max" else np.add)(pooled[bags], vectors)
        if pooling == "mean":
            pooled /= np.maximum(lengths, 1)[:, None].astype(dtype)
    return torch.from_numpy(pooled).to(getattr(torch, table.dtype))
