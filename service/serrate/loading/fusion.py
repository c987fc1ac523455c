"""Takes the lookups out of a graph and joins them into pools, wherever that is the same computation.

Two things must hold. The trace saw the lookup pool one feature's lists, row by row. And between the arguments and the
lookup stand only operators that lay a KJT out, and perhaps one `% n`, so that it does the same for any lists.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from serrate.engine import jagged
from serrate.engine.lookup import Pool, Slot
from serrate.engine.tables import Place
from serrate.loading import ir
from serrate.loading.columns import Span, gather_columns
from serrate.loading.guards import GUARDS
from serrate.loading.nodes import (
    ASSERTIONS,
    CASTS,
    CONSTANT,
    DTYPE,
    FEED,
    POOL,
    SHAPE,
    SIZES,
    STORED,
    argument,
    aten,
    in_place_nodes,
    packet,
    placeholder,
    remove_dead,
    spreading,
)
from serrate.loading.tracing import Bags
from serrate.signature import Signature

_LAYOUT_OPERATORS = (
    "view reshape _unsafe_view flatten squeeze unsqueeze contiguous clone alias lift_fresh_copy to _to_copy "
    "slice narrow select split split_with_sizes unbind cat stack pad constant_pad_nd gather index index_select "
    "sum cumsum diff add sub item _local_scalar_dense scalar_tensor zeros new_zeros empty arange repeat_interleave"
)
_LAYOUT = {
    *(getattr(aten, name) for name in _LAYOUT_OPERATORS.split()),
    *(operator.getitem, operator.add, operator.sub, operator.mul, operator.floordiv),
    *(ir.key_offsets, ir.key_values, ir.from_zero, *GUARDS),
    *(jagged.asynchronous_complete_cumsum, jagged.asynchronous_exclusive_cumsum, jagged.offsets_range),
    *(jagged.permute_1D_sparse_data, jagged.permute_2D_sparse_data, jagged.permute_2D_sparse_data_input1D),
}


def fuse(graph: fx.Graph, traced: dict[fx.Node, Bags], places: dict[str, Place], signature: Signature) -> list[str]:
    """Put pools in place of the lookups that allow it, and return the names of their tables."""
    overwritten = {source for node in in_place_nodes(graph) for source in node.all_input_nodes[:1]}
    layout = _layout_nodes(graph, {bags.hash for bags in traced.values()})
    if not layout.isdisjoint(overwritten & _ancestors(list(traced)) | _from_lists(graph) & overwritten):
        return []
    members: dict[tuple[Any, ...], list[tuple[fx.Node, Slot]]] = defaultdict(list)
    tables = []
    for node, bags in traced.items():
        table = argument(node, "weight")
        place = places.get(table.meta.get(STORED))
        if (
            place
            and _modulus(bags) <= place.rows
            and table not in overwritten
            and _is_plain(node, bags, layout, signature)
        ):
            by_position = bags.position_weights.meta[CONSTANT].float().numpy() if bags.position_weights else None
            kind = (place.matrix, argument(node, "mode"), bags.weighted, by_position is None, not bags.hash)
            # A feature that two tables of one kind read needs a second pool.
            turn = sum(s.feature == bags.feature for key in members if key[:-1] == kind for _, s in members[key])
            members[*kind, turn].append((node, Slot(bags.feature, place.first_row, by_position, _modulus(bags))))
            tables.append(table.meta[STORED])
    spans: dict[fx.Node, Span] = {}
    for (matrix, mode, weighted, *_), slots in members.items():
        pool = Pool(matrix, mode, weighted, tuple(slot for _, slot in slots))
        source = placeholder(graph, **{POOL: pool, SHAPE: (None, pool.width), DTYPE: matrix.dtype})
        for at, (node, _slot) in enumerate(slots):
            spans |= {result: Span(source, at * matrix.width, matrix.width) for result in node.users}
    if spans:
        gather_columns(graph, spans)
        _count_rows_in(next(iter(spans.values())).source)
        _remove_layout(graph, layout)
    return tables


def _modulus(bags: Bags) -> int:
    return argument(bags.hash, "other") if bags.hash else 0


def _is_plain(node: fx.Node, bags: Bags, layout: set[fx.Node], signature: Signature) -> bool:
    padding, longest = argument(node, "padding_idx"), signature.sparse[bags.feature].max_length
    if bags.position_weights and (longest is None or longest > len(bags.position_weights.meta[CONSTANT])):
        return False
    return (
        (padding is None or (padding == -1 and packet(node) is not aten.embedding_bag))
        and layout.issuperset(node.all_input_nodes)
        and all(user.target is operator.getitem and user.args[1] == 0 for user in node.users)
    )


def _layout_nodes(graph: fx.Graph, hashes: set[fx.Node | None]) -> set[fx.Node]:
    layout: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            lays_out = FEED not in node.meta or node.meta[FEED].part != "dense"
        elif node.target in SIZES:
            lays_out = node.args[0].op == "placeholder" or node.args[0] in layout
        else:
            known = packet(node) in _LAYOUT or node in hashes
            lays_out = known and layout.issuperset(node.all_input_nodes) and not _loses_some(node)
        if lays_out:
            layout.add(node)
    return layout


def _loses_some(node: fx.Node) -> bool:
    """Whether it drops something that only long lists or large ids have, which a trace would miss."""
    if node.target in CASTS:
        return node.meta.get(DTYPE) in (torch.int8, torch.uint8, torch.int16, torch.bool)
    if packet(node) is aten.slice:
        shape = node.all_input_nodes[0].meta.get(SHAPE)
        fixed = [abs(end) for end in node.args[2:4] if isinstance(end, int)]
        return (not shape or shape[argument(node, "dim")] is None) and any(1 < end < 2**62 for end in fixed)
    return False


def _ancestors(nodes: list[fx.Node]) -> set[fx.Node]:
    found, waiting = set(nodes), list(nodes)
    while waiting:
        fresh = set(waiting.pop().all_input_nodes) - found
        found |= fresh
        waiting += fresh
    return found


def _list_feeds(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if FEED in node.meta and node.meta[FEED].part != "dense"]


def _from_lists(graph: fx.Graph) -> set[fx.Node]:
    return spreading(graph, _list_feeds(graph), lambda node: node.target not in SIZES)


def _count_rows_in(pool: fx.Node) -> None:
    """Graphs often take the batch size from a KJT's lengths, which would have to be laid out for that alone."""
    graph = pool.graph
    for source in _list_feeds(graph):
        feed = source.meta[FEED]
        for user in [user for user in source.users if user.target in SIZES]:
            by_row = feed.part == "inverse" and user.args[1:] == (1,)
            if by_row or feed.part in ("lengths", "offsets", "starts"):
                with graph.inserting_before(user):
                    rows = graph.call_function(SIZES[0], (pool, 0))
                    lists = graph.call_function(operator.mul, (rows, 1 if by_row else len(feed.features)))
                    user.replace_all_uses_with(graph.call_function(operator.add, (lists, int(feed.part == "offsets"))))


def _remove_layout(graph: fx.Graph, layout: set[fx.Node]) -> None:
    """Assertions about a layout that nothing reads any more would keep it alive."""
    assertions = [node for node in graph.nodes if node.target in ASSERTIONS]
    effects = [node for node in graph.nodes if node.op == "output" or node.meta.get("effect")]
    live = _ancestors([node for node in effects if node.target not in ASSERTIONS] + in_place_nodes(graph))
    unread = set(_list_feeds(graph)) - live
    about_unread = spreading(graph, unread, lambda node: node in layout or DTYPE not in node.meta)
    for node in assertions:
        if node in about_unread:
            graph.erase_node(node)
    remove_dead(graph)
