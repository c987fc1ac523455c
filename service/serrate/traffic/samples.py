"""Made-up rows that a signature admits, for probing and warming up."""

import numpy as np

from serrate.rows import Ints, Rows, with_lengths
from serrate.signature import Signature


def sample_lengths(signature: Signature, rng: np.random.Generator, rows: int, longest: int = 4) -> Ints:
    """(rows, features), for a batch near that size."""
    return fitted(signature, rng, rng.integers(0, longest + 1, (signature.shapes.nearest(rows), len(signature.sparse))))


def fitted(signature: Signature, rng: np.random.Generator, lengths: Ints) -> Ints:
    """`lengths` (rows, features), changed as far as needed for the model to take them with no padding."""
    shortest = np.array([feature.min_length for feature in signature.sparse], np.int64)
    longest = np.array([2**31 if f.max_length is None else f.max_length for f in signature.sparse], np.int64)
    lengths = lengths.clip(shortest, longest)
    for bound in signature.shapes.id_counts:
        inside = np.isin(np.arange(len(shortest)), bound.features)
        while True:
            total = int(lengths[:, inside].sum())
            change = max(bound.min, total if bound.max is None else min(total, bound.max)) - total
            free = np.flatnonzero(inside & (lengths < longest if change > 0 else lengths > shortest))
            if not change or not len(free):
                break
            lengths.flat[rng.permutation(free)[: abs(change)]] += np.sign(change)
    return lengths


def sample_rows(signature: Signature, rng: np.random.Generator, lengths: Ints, positive: bool = False) -> Rows:
    """Random values for those `lengths`. Some models give only NaN unless dense values are `positive`."""
    rows = with_lengths(signature, lengths)
    sizes = np.array([feature.ids or 1000 for feature in signature.sparse], np.int64)
    rows.values[:] = rng.integers(0, sizes[rows.features].repeat(rows.lengths))
    if rows.weights is not None:
        weighted = np.array([feature.weighted for feature in signature.sparse])[rows.features].repeat(rows.lengths)
        rows.weights[weighted] = rng.uniform(0.5, 1.5, weighted.sum())
    for feature, array in zip(signature.dense, rows.dense, strict=True):
        if array.dtype.kind == "f":
            array[:] = rng.uniform(0.05, 1, array.shape) if positive else rng.normal(size=array.shape)
        else:
            array[:] = rng.integers(0, min(feature.ids or 2, 100 if array.itemsize == 1 else 30_000), array.shape)
    return rows
