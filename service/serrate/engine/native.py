"""The native engine: lookups and graph in serrate's own kernels, with no call to torch and none for each operator."""

from collections.abc import Callable
from functools import lru_cache

import torch

from serrate import extension
from serrate.engine.lookup import Lookup, Pool
from serrate.engine.lowering import lower
from serrate.engine.matrices import MAX, MEAN
from serrate.engine.program import Program
from serrate.engine.sharing import MOST_SETS, SHARED_FROM_ROWS
from serrate.rows import Array, Rows, Scores
from serrate.signature import Signature


class NativeEngine:
    """For a rectangular program on the CPU. It uses one thread, and frees the GIL. Several threads may run it."""

    overlaps = False

    def __init__(self, program: Program, signature: Signature) -> None:
        """Raises `Unsupported`."""
        writer, shapes = lower(program, signature)
        self._steps, self._taps = writer.steps, program.taps
        self._shapes = [(-1, *shape) for shape in shapes]
        self._reaches = lru_cache(MOST_SETS)(writer.reaches)
        self._pools = [_pooling(pool, program.features) for pool in program.pools]
        self._dense = [feed.features[0] for feed in program.feeds]

    def prepare(self, rows: Rows) -> Rows:
        return rows

    def run(self, rows: Rows) -> Scores:
        count = len(rows.index)
        requests = rows.requests or [count]
        reaches = self._reaches(rows.shared) if rows.shared and count >= SHARED_FROM_ROWS * len(requests) else b""
        inputs = [pool(rows) for pool in self._pools] + [rows.dense[at] for at in self._dense]
        flat = self._steps.run(inputs, requests if reaches else [count], reaches)
        results = [result.reshape(shape) for result, shape in zip(flat, self._shapes, strict=True)]
        return {tap.name: tap.read(results, count) for tap in self._taps}


def _pooling(pool: Pool, features: int) -> Callable[[Rows], Array]:
    """The rarer kinds of lookup stay with torch."""
    plain = all(slot.position_weights is None and not slot.modulus for slot in pool.slots)
    if plain and pool.mode != MAX and pool.matrix.data.dtype is torch.float32:
        slots = [(slot.feature, slot.first_row) for slot in pool.slots]
        native = extension.native.Pooling(pool.matrix.data.numpy(), slots, pool.mode == MEAN).pool
        return lambda rows: native(rows.values, rows.weights if pool.weighted else None, rows.lengths, rows.index)
    lookup = Lookup(pool, features)
    return lambda rows: lookup.pool(map(torch.from_numpy, lookup.plan(rows))).numpy()
