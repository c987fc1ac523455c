"""Gives a graph its weights: tables through the store, and the rest as they are."""

from functools import partial
from pathlib import Path

from torch import fx

from serrate.engine.tables import Place, Table, store
from serrate.loading.archive import Archive
from serrate.loading.mapping import map_tables
from serrate.loading.nodes import BAGS, CONSTANT, STORED, aten


def attach_weights(graph: fx.Graph, archive: Archive, cache_dir: Path | None) -> dict[str, Place]:
    """Read every weight that the graph uses, and return the places of those that are tables.

    With no `cache_dir` the tables stay where they are in the archive.
    """
    stored = {node: archive.stored(node.meta[STORED]) for node in graph.nodes if STORED in node.meta}
    tables = []
    for node, weight in stored.items():
        lookups = {user.target for user in node.users if user.args and user.args[0] is node}
        pooled = not lookups.isdisjoint(BAGS)
        if (pooled or aten.embedding.default in lookups) and len(weight.shape) == 2 and weight.bytes:
            rows, width = weight.shape
            tables.append(Table(weight.name, rows, width, weight.dtype, pooled, partial(archive.chunks, weight)))
    places = store(tables, archive.identity, cache_dir) if cache_dir else map_tables(tables, archive)
    for node, weight in stored.items():
        node.meta[CONSTANT] = places[weight.name].table if weight.name in places else archive.read(weight)
    return places
