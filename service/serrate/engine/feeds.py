"""Rows as the literal tensors that a graph's arguments hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from serrate.rows import Array, Ints, Rows, offsets_of

Part = Literal["dense", "values", "weights", "lengths", "offsets", "starts", "strides", "inverse"]


@dataclass(frozen=True)
class Feed:
    """One input of a graph. A KJT is laid out key by key, and a variable-batch one with a list for every row."""

    part: Part
    """`starts` are offsets without the last entry."""
    features: tuple[int, ...]
    """Positions in `Signature.sparse`, in key order; for `dense`, one position in `Signature.dense`."""
    dtype: str
    """As it travels, so a NumPy name."""
    ranks: int = 1
    """The second dimension of `strides`."""


def lay_out(feeds: Sequence[Feed], rows: Rows) -> list[Array]:
    """A fresh, contiguous array for each feed, which the graph is free to overwrite."""
    positions: dict[tuple[int, ...], Ints] = {}
    return [np.array(_part(feed, rows, positions), feed.dtype, order="C") for feed in feeds]


def _part(feed: Feed, rows: Rows, positions: dict[tuple[int, ...], Ints]) -> Array:
    if feed.part == "dense":
        return rows.dense[feed.features[0]]
    if feed.part == "inverse":
        return np.tile(np.arange(len(rows)), (len(feed.features), 1))
    if feed.part == "strides":
        return np.tile([len(rows)] + [0] * (feed.ranks - 1), (len(feed.features), 1))
    bags = rows.index[:, feed.features].T.ravel()
    if feed.part == "lengths":
        return rows.lengths[bags]
    if feed.part in ("offsets", "starts"):
        return offsets_of(rows.lengths[bags])[: len(bags) + (feed.part == "offsets")]
    if feed.features not in positions:
        positions[feed.features] = rows.positions(bags)
    source = rows.values if feed.part == "values" else rows.weights
    assert source is not None
    return source[positions[feed.features]]
