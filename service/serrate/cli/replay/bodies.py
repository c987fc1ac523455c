"""Made-up requests as bodies, by column. They are all written before a run, which then only has to send them."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from serrate.cli.replay.target import Described
from serrate.core.rows import Array, Rows, offsets_of
from serrate.core.vocabulary import Word
from serrate.serving.traffic.synthesis import Synthesizer

MOST_BODIES = 10_000
MOST_BYTES = 64 * 2**20


def write_bodies(synthesizer: Synthesizer, model: Described, count: int, packed: bool) -> list[bytes]:
    """Up to `count` of them, as JSON or as msgpack with `packed` arrays."""
    bodies: list[bytes] = []
    size, encode = 0, msgspec.msgpack.encode if packed else msgspec.json.encode
    while len(bodies) < min(count, MOST_BODIES) and size < MOST_BYTES:
        bodies.append(encode(_document(synthesizer.request(), model, packed)))
        size += len(bodies[-1])
    return bodies


def _document(rows: Rows, model: Described, packed: bool) -> dict[str, Any]:
    def spell(name: str, array: Array, words: Mapping[str, Word | None] = model.words) -> Any:
        if name in words:
            if words[name] is None:
                return np.char.mod("%x", array.astype(np.uint64)).tolist()
            return np.full(array.shape, words[name]).tolist()
        if packed and name not in rows.shared:
            return {"dtype": array.dtype.name, "data": array.astype(array.dtype.newbyteorder("<")).tobytes()}
        return array.tolist()

    if not len(rows):
        return {"instances": []}
    if model.feed_options:
        rows.shared = frozenset(model.signature.features)
    inputs: dict[str, Any] = {}
    shared: dict[str, Any] = {}
    offsets, bags = offsets_of(rows.lengths).tolist(), pairwise([*rows.index[0].tolist(), len(rows.lengths)])
    for feature, (first, last) in zip(model.signature.sparse, bags, strict=False):
        name, ids = feature.name, slice(offsets[first], offsets[last])
        column = {"values": spell(name, rows.values[ids])}
        if feature.weighted and rows.weights is not None:
            column["weights"] = spell(name, rows.weights[ids], {})
        if name in rows.shared:
            shared[name] = column if feature.weighted else column["values"]
        else:
            inputs[name] = column | {"lengths": spell(name, rows.lengths[first:last], {})}
    for dense, array in zip(model.signature.dense, rows.dense, strict=True):
        array = np.clip(array, *model.ends[dense.name]) if dense.name in model.ends else array
        if dense.name in rows.shared:
            shared[dense.name] = spell(dense.name, np.asarray(array[0]))
        else:
            inputs[dense.name] = spell(dense.name, array)
    if model.feed_options:
        return {"shared": shared} | model.feed_options
    return {"inputs": inputs} | ({"shared": shared} if shared else {}) | ({} if inputs else {"rows": len(rows)})
