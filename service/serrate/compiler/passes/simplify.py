"""Small rewrites that leave a graph's results as they are, and leave less for a back end to do or to understand."""

import operator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx

from serrate.compiler.analysis.facts import Facts, constant_of, facts
from serrate.compiler.passes.driver import rewrite
from serrate.compiler.passes.editing import is_plain, is_pointwise, replace_node, reshaped, sizes_of, unreshaped
from serrate.compiler.passes.lookups import ids_read_by
from serrate.graph import jagged
from serrate.graph.lookup import lookup
from serrate.graph.nodes import EFFECT, FLAG, VALUE, argument, aten, call_before, calls, packet
from serrate.graph.private import is_operator, writes_in_place
from serrate.graph.program import Draft, Program
from serrate.graph.traits import Kind, kind_of
from serrate.graph.values import CONSTANT

_LARGEST_FOLDED = 1 << 22  # elements, unless requests look up its rows
_UNPADS = (
    jagged.dense_to_jagged,
    jagged.jagged_dense_elementwise_add_jagged_output,
    jagged.jagged_dense_elementwise_mul,
)
_RANGE_HINTS = (aten.sym_constrain_range, aten.sym_constrain_range_for_size)


def simplify(program: Program) -> Program:
    """Compute once what no request changes, drop what changes nothing, and state each reshape in plain numbers."""
    if any(writes_in_place(node.target) for node in calls(program.graph)):
        return program
    draft = Draft(program)
    for node in calls(draft.graph):
        if node.meta.get(EFFECT) and _always_passes(node):
            draft.graph.erase_node(node)
        elif facts(node).axis == CONSTANT:
            _fold(draft, node)
    rules = _unchanged, _plain_reshape, _before_reshapes, _diagonal_as_mask, _pairs_as_columns, _offsets_as_given
    return rewrite(rewrite(draft.finish(), *rules), partial(_repeated, {}))


def _repeated(firsts: dict[tuple[Any, str], fx.Node], _: Draft, node: fx.Node) -> fx.Node | None:
    """One call stands for all that have the same arguments. A guard's flag says what it means, so each stays."""
    known = kind_of(node) is not None or node.target is aten.sym_size.int
    if not known or node.target is lookup or node.meta.get(EFFECT) or FLAG in node.meta:
        return None
    first = firsts.setdefault((node.target, repr((node.args, node.kwargs))), node)
    return None if first is node else first


def _always_passes(node: fx.Node) -> bool:
    if packet(node) in _RANGE_HINTS:
        return facts(node.all_input_nodes[0]).size is not None and argument(node, "max") is None
    return node.target is aten._assert_scalar.default and all(
        facts(claim).holds or facts(claim).constant is True for claim in node.all_input_nodes
    )


def _fold(draft: Draft, node: fx.Node) -> None:
    result, target = facts(node).constant, node.target
    if isinstance(result, int | float):
        for user in list(node.users):
            user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda n: result if n is node else n)
    elif table := _whole_table(node):
        node.replace_all_uses_with(table)
    elif isinstance(result, Tensor) and any(facts(user).axis != CONSTANT for user in node.users if user.op != "output"):
        own = not is_operator(target) or getattr(target, "namespace", "") == "aten"
        is_table = any(ids_read_by(user) and user.args[0] is node for user in node.users)
        if own and result.layout is torch.strided and (is_table or result.numel() <= _LARGEST_FOLDED):
            replace_node(node, draft.add_weight(result.clone(memory_format=torch.contiguous_format)))  # as it is stored


def _whole_table(node: fx.Node) -> fx.Node | None:
    """`embedding(arange(n))` is the table itself, which needs no copy."""
    if not (ids := ids_read_by(node)) or kind_of(node) is Kind.BAG:
        return None
    table, rows = node.all_input_nodes[0], constant_of(ids)
    whole = facts(table).shape == facts(node).shape and torch.equal(rows.long(), torch.arange(len(rows)))
    return table if whole else None


def _unchanged(_: Draft, node: fx.Node) -> fx.Node | None:
    """The operand of a cast to its own dtype, of `x[:]`, or of a reshape or a join that leaves it as it is."""
    sources, kind, known = node.all_input_nodes, kind_of(node), facts(node)
    if (
        not sources
        or not known.dtype
        or (facts(sources[0]).dtype, facts(sources[0]).shape) != (known.dtype, known.shape)
    ):
        return None
    if kind is Kind.CAST:  # one that fixes the strides may matter to an operator that is not understood
        return sources[0] if known.axis.batched or packet(node) in (aten.to, aten.alias) else None
    lone = kind is Kind.JOIN and len(argument(node, "tensors")) == 1
    whole = packet(node) in (aten.slice, aten.narrow) and known.axis == facts(sources[0]).axis
    return sources[0] if known.axis.batched and (lone or whole or kind is Kind.RESHAPE) else None


def _plain_reshape(_: Draft, node: fx.Node) -> fx.Node | None:
    """So a bare `squeeze()` no longer takes away a batch of one row, and `view` does not mind the strides."""
    known = facts(node)
    if kind_of(node) is not Kind.RESHAPE:
        return None
    if known.axis.batched and not known.layout:
        return reshaped(node, node.all_input_nodes[0], sizes_of(node))
    return call_before(node, aten.reshape.default, *node.args) if packet(node) is aten.view else None


def _before_reshapes(_: Draft, node: fx.Node) -> fx.Node | None:
    """`tanh(reshape(x))` is `reshape(tanh(x))`, whose reshape the next one then absorbs."""
    known, sources = facts(node), {each: unreshaped(each) for each in node.all_input_nodes}
    if not is_pointwise(node) or known.dtype != "float32" or any(kind_of(n) is not Kind.RESHAPE for n in node.users):
        return None
    if any(facts(each).shape != known.shape or own is each or VALUE not in own.meta for each, own in sources.items()):
        return None
    if len(forms := {(facts(each).axis, facts(each).shape) for each in sources.values()}) > 1:
        return None
    (axis, shape), (args, kwargs) = forms.pop(), fx.map_arg((node.args, node.kwargs), sources.__getitem__)
    made = call_before(node, cast(Any, node.target), *args, **kwargs)
    made.meta[VALUE] = Facts(axis, known.dtype, shape, known.features)
    return reshaped(node, made, sizes_of(node))


def _diagonal_as_mask(draft: Draft, node: fx.Node) -> fx.Node | None:
    """A new main diagonal for square matrices, as a `where`, which every back end has."""
    if node.target is not aten.diagonal_scatter.default or argument(node, "offset") or not is_plain(node):
        return None
    (base, diagonal), shape = node.args[:2], facts(node).shape
    if {argument(node, name) % len(shape) for name in ("dim1", "dim2")} != {len(shape) - 2, len(shape) - 1}:
        return None
    if shape[-1] != shape[-2]:
        return None
    mask = draft.add_weight(torch.eye(shape[-1], dtype=torch.bool))
    return call_before(node, aten.where.self, mask, call_before(node, aten.unsqueeze.default, diagonal, -1), base)


def _pairs_as_columns(draft: Draft, node: fx.Node) -> fx.Node | None:
    """`x[:, i, j]`, with which DLRM picks its interactions, is eight times quicker as one `index_select`."""
    args: Any = node.args
    if node.target is not aten.index.Tensor or len(args[1]) != 3 or args[1][0] is not None:
        return None
    source, pairs = facts(args[0]), [constant_of(index) for index in args[1][1:]]
    if len(source.shape) != 3 or not source.axis.batched or source.axis.dim:
        return None
    if any(index is None or index.dim() != 1 or index.dtype != torch.int64 for index in pairs):
        return None
    _, height, width = source.shape
    columns = torch.arange(height * width).view(height, width)[pairs[0], pairs[1]]
    flat = call_before(node, aten.reshape.default, args[0], [-1, height * width])
    return call_before(node, aten.index_select.default, flat, 1, draft.add_weight(columns))


def _offsets_as_given(_: Draft, node: fx.Node) -> fx.Node | None:
    """fbgemm hands its offsets back beside jagged values, which would make them seem to follow from those floats."""
    given: Any = node.args[0] if node.target is operator.getitem else None
    if not given or given.target is not operator.getitem or given.args[1] != 1 or given.args[0].target not in _UNPADS:
        return None
    offsets: fx.Node = given.args[0].args[1][node.args[1]]
    return offsets
