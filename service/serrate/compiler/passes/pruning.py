"""Leaves out the positions of a sequence that nothing reads, as where a transformer's last position is its result."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx

from serrate.compiler.analysis.facts import facts
from serrate.compiler.passes.driver import rewrite
from serrate.compiler.passes.editing import is_plain, reshaped, sizes_of
from serrate.compiler.passes.positions import Narrowing, Picking, operand_dims, span_read_by
from serrate.graph.nodes import VALUE, aten, call_before
from serrate.graph.program import Draft, Program
from serrate.graph.traits import Kind, kind_of
from serrate.graph.values import ROW


def prune_positions(program: Program) -> Program:
    gone = set[fx.Node]()  # nodes that nothing reads any more
    return rewrite(program, partial(_fixed_span, gone), partial(_own_position, gone), backwards=True)


def _fixed_span(gone: set[fx.Node], draft: Draft, node: fx.Node) -> fx.Node | None:
    """`x[:, -1]`."""
    read = None if node in gone else span_read_by(node)
    if not read or not (through := _read_only_by(node, read[0], lambda *_: True)):
        return None
    gone |= through
    return _shaped_as(node, Narrowing(draft, node, through, read[1]).part(node.all_input_nodes[0], read[0]))


def _own_position(gone: set[fx.Node], draft: Draft, node: fx.Node) -> fx.Node | None:
    """`x[arange(rows), last]`, and the `gather` that does the same."""
    args: Any = node.args
    if node.target not in (aten.gather.default, aten.index.Tensor) or not _by_row(node) or not _by_row(args[0]):
        return None
    wraps = node.target is aten.index.Tensor
    if wraps:
        if len(args[1]) != 2 or None in args[1] or facts(args[1][0]).row_numbers != (ROW, 1):
            return None
        dim, index = 1, args[1][1]
        whole = len(facts(args[1][0]).shape) == len(facts(index).shape) == 1
    else:
        dim, index = args[1] % len(facts(node).shape), args[2]
        index = index.all_input_nodes[0] if kind_of(index) is Kind.EXPAND else index
        whole = sizes_of(node) == [1 if at == dim else size for at, size in enumerate(sizes_of(args[0]))]
    if not whole or not _by_row(index) or facts(index).dtype != "int64" or set(facts(index).shape[1:]) - {1}:
        return None
    if node in gone or not (through := _read_only_by(node, dim, Picking.passes)):
        return None
    gone |= through
    index = call_before(node, aten.remainder.Scalar, index, facts(args[0]).shape[dim]) if wraps else index
    return _shaped_as(node, Picking(draft, node, through, index).part(args[0], dim))


def _by_row(node: fx.Node) -> bool:
    return VALUE in node.meta and is_plain(node) and facts(node).axis == ROW


def _shaped_as(node: fx.Node, part: fx.Node) -> fx.Node:
    same_rank = len(facts(node).shape) == len(facts(node.all_input_nodes[0]).shape)
    return part if same_rank else reshaped(node, part, sizes_of(node))


def _read_only_by(reader: fx.Node, dim: int, passes: Callable[[fx.Node, dict[fx.Node, int]], bool]) -> set[fx.Node]:
    """The nodes of which nothing is needed but the positions that `reader` takes. None, unless one is costly."""
    asked: dict[fx.Node, dict[fx.Node, int]] = {reader: {reader.all_input_nodes[0]: dim}}
    for node in reversed(reader.graph.nodes):
        dims = {asked.get(user, {}).get(node) for user in node.users}
        found = operand_dims(node, own) if len(dims) == 1 and (own := dims.pop()) is not None else None
        if found is not None and passes(node, found):
            asked[node] = found
    return set(asked) - {reader} if any(kind_of(node) is Kind.PRODUCT for node in asked) else set()
