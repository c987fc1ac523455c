"""Id ranges: where ids reach tables unchanged, the smallest of those tables bounds them."""

import math
from dataclasses import replace
from typing import Any, cast

from torch import fx

from serrate.loading.tracing import Trace
from serrate.signature import Signature


def with_id_ranges(signature: Signature, found: Trace) -> Signature:
    sparse, elements = _smallest_tables(found.sparse), _smallest_tables(found.dense)
    dense = []
    for at, feature in enumerate(signature.dense):
        # Each element may index a table of its own. Decoding checks the largest, and the guards the others.
        sizes = [elements.get((at, element), 0) for element in range(math.prod(feature.shape))]
        dense.append(replace(feature, ids=max(sizes)) if sizes and all(sizes) else feature)
    bounded = tuple(replace(feature, ids=sparse.get(at)) for at, feature in enumerate(signature.sparse))
    return replace(signature, sparse=bounded, dense=tuple(dense))


def remove_needless_guards(graph: fx.Graph, signature: Signature, found: Trace) -> None:
    """Those that see only ids which decoding has checked."""
    for guard in found.sparse.keys() - found.mixed:
        sizes = [signature.sparse[at].ids for at in found.sparse[guard]]
        sizes += [signature.dense[at].ids for at, _ in found.dense[guard]]
        if sizes and all(size and size <= _size(guard) for size in sizes):
            guard.replace_all_uses_with(guard.all_input_nodes[0])
            graph.erase_node(guard)


def _smallest_tables(reached: dict[fx.Node, set[Any]]) -> dict[Any, int]:
    largest_first = sorted(reached, key=_size, reverse=True)
    return {source: _size(guard) for guard in largest_first for source in reached[guard]}


def _size(guard: fx.Node) -> int:
    return cast(int, guard.args[2])
