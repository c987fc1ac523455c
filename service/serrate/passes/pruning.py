"""Leaves out the positions of a sequence that nothing reads, as where a transformer's last position is its result."""

from torch import fx

from serrate.ir.nodes import calls
from serrate.ir.program import Draft, Program
from serrate.ir.traits import Kind, kind_of
from serrate.passes.analysis.facts import facts
from serrate.passes.editing import replace_node, reshaped, sizes_of
from serrate.passes.positions import Narrowing, operand_dims, span_read_by


def prune_positions(program: Program) -> Program:
    draft, gone = Draft(program), set[fx.Node]()
    for node in reversed(calls(draft.graph)):
        if node in gone or not (read := span_read_by(node)):
            continue
        (dim, span), source = read, node.all_input_nodes[0]
        through = _read_only_by(node, dim)
        if any(kind_of(each) is Kind.PRODUCT for each in through):
            part = Narrowing(draft, node, through, span).part(source, dim)
            same_rank = len(facts(node).shape) == len(facts(source).shape)
            replace_node(node, part if same_rank else reshaped(node, part, sizes_of(node)))
            gone |= through
    return draft.finish() if gone else program


def _read_only_by(reader: fx.Node, dim: int) -> set[fx.Node]:
    """The nodes of which nothing is needed but the positions that `reader` takes."""
    asked: dict[fx.Node, dict[fx.Node, int]] = {reader: {reader.all_input_nodes[0]: dim}}
    for node in reversed(reader.graph.nodes):
        dims = {asked.get(user, {}).get(node) for user in node.users}
        if len(dims) == 1 and (own := dims.pop()) is not None and (found := operand_dims(node, own)) is not None:
            asked[node] = found
    return set(asked) - {reader}
