"""Computes once what a model computes alike for every row, such as the embeddings of `arange(n).expand(rows, n)`."""

from functools import cache

from torch import fx

from serrate.compiler.analysis.facts import facts
from serrate.compiler.passes.editing import is_pointwise, sizes_of
from serrate.graph.inputs import InputSpec
from serrate.graph.nodes import INPUT, VALUE, aten, call_before, calls, placeholder
from serrate.graph.program import Draft, Program, Results, results_of, set_results
from serrate.graph.traits import Kind, kind_of


def fold_uniform(program: Program) -> Program:
    """One row of such a value becomes a weight. A flag that can never be set goes."""
    draft = Draft(program)
    uniform = {node: row for node in calls(draft.graph) if (row := facts(node).every_row) is not None}
    tensors, flags = results_of(draft.graph)
    kept = tuple(flag for flag in flags if flag not in uniform or uniform[flag].any())
    set_results(draft.graph, Results(tensors, kept))
    first, changed = calls(draft.graph)[:1], kept != flags

    @cache
    def rows() -> fx.Node:
        given = placeholder(draft.graph, **{INPUT: InputSpec("rows", (), "uint8")})
        return call_before(first[0], aten.sym_size.int, given, 0)

    for node, row in uniform.items():
        weight = draft.add_weight(row.contiguous().clone())
        for user in [user for user in node.users if user not in uniform and user.op != "output"]:
            if _has_rows_without(user, node):
                user.replace_input_with(node, weight)
                changed = True
            elif kind_of(node) is not Kind.EXPAND and any(each in uniform for each in node.all_input_nodes):
                sizes = [rows() if size == -1 else 1 for size in sizes_of(node)]
                user.replace_input_with(node, call_before(user, aten.repeat.default, weight, sizes))
                changed = True
    return draft.finish() if changed else program


def _has_rows_without(user: fx.Node, operand: fx.Node) -> bool:
    """Whether it broadcasts that operand over another's rows. Some operators keep the shape of their first."""
    if not is_pointwise(user):
        return False
    others = [each for each in user.all_input_nodes if VALUE in each.meta and facts(each).every_row is None]
    symmetric = user.target in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.__and__.Tensor)
    full = any(facts(each).axis.batched for each in others)
    return full and (symmetric or user.args[0] is not operand)
