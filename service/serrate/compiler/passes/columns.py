"""Gives a graph dense numbers as one matrix, where it would take them one at a time and join them."""

from bisect import bisect_right
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, fx

from serrate.compiler.analysis.analyse import first_columns
from serrate.compiler.analysis.facts import facts
from serrate.compiler.passes.driver import rewrite
from serrate.compiler.passes.editing import is_plain, joined, linear_weights, reshaped, sizes_of, unreshaped
from serrate.graph.inputs import InputSpec
from serrate.graph.nodes import INPUT, argument, aten, call_before, packet, placeholder
from serrate.graph.program import Draft, Program
from serrate.graph.traits import Kind, kind_of
from serrate.graph.values import ROW


class _Form(NamedTuple):
    """Parts of one form can be read together."""

    dtype: str
    per_request: bool
    width: int
    """Of the vector that each number becomes, or 0."""


class _Part(NamedTuple):
    form: _Form
    columns: list[tuple[int, int]]
    """Each a feature, and a position in its flattened row."""
    layer: tuple[Tensor, Tensor] | None
    """The weight and the bias that make a vector of its one number."""


def join_columns(program: Program) -> Program:
    return rewrite(program, partial(_joined_as_matrix, program), backwards=True)


def _joined_as_matrix(program: Program, draft: Draft, node: fx.Node) -> fx.Node | None:
    if not _joins_whole_rows(node):
        return None
    parts, tensors = {each: _part(each, program) for each in node.all_input_nodes}, argument(node, "tensors")
    forms = {each: part.form for each, part in parts.items() if part}
    runs = [(form, list(run)) for form, run in groupby(tensors, forms.get)]
    if not any(form and len(run) > 1 for form, run in runs):
        return None
    sizes, pieces = [-1, -1, *sizes_of(node)[2:]], []
    for form, run in runs:
        read = [own for each in run if (own := parts[each])]
        for members in [run] if form else [[each] for each in run]:
            sizes[1] = sum(facts(each).shape[1] if packet(node) is not aten.stack else 1 for each in members)
            pieces.append(_matrix(draft, node, read, sizes) if form else reshaped(node, members[0], sizes))
    return joined(node, pieces, 1)


def _joins_whole_rows(node: fx.Node) -> bool:
    """Whether a row of the result is a row of each operand, one after another."""
    if kind_of(node) is not Kind.JOIN or not is_plain(node) or argument(node, "dim") % len(facts(node).shape) != 1:
        return False
    return all((facts(each).axis, facts(each).dtype) == (ROW, facts(node).dtype) for each in node.all_input_nodes)


def _part(node: fx.Node, program: Program) -> _Part | None:
    """None unless it is a request's own numbers, perhaps cast, and perhaps each times a vector."""
    node = unreshaped(node)
    if layer := linear_weights(node):
        node = unreshaped(node.all_input_nodes[0])
    if node.target is aten.to.dtype and facts(node).dtype == "float32":
        node = unreshaped(node.all_input_nodes[0])
    elif "float" not in str(facts(node).dtype) or (layer and facts(node).dtype != "float32"):
        return None
    known = facts(node)
    if not known.cells or known.axis != ROW or known.narrowed:
        return None
    numbers, offsets, moduli = (each[0].flatten() for each in known.cells)
    if not numbers.all() or offsets.any() or moduli.any() or (layer and len(numbers) > 1):
        return None
    firsts = first_columns(program.signature)
    columns = [(at := bisect_right(firsts, number) - 1, number - firsts[at]) for number in numbers.tolist()]
    if any(program.signature.dense[at].dtype != known.dtype for at, _ in columns) or known.dtype == "bfloat16":
        return None
    return _Part(_Form(str(known.dtype), known.per_request, layer[0].numel() if layer else 0), columns, layer)


def _matrix(draft: Draft, before: fx.Node, parts: list[_Part], sizes: list[int]) -> fx.Node:
    form, dtype = parts[0].form, str(facts(before).dtype)
    features, columns = zip(*(column for part in parts for column in part.columns), strict=True)
    spec = InputSpec("columns", features, form.dtype, per_request=form.per_request, columns=columns)
    made = placeholder(draft.graph, **{INPUT: spec})
    made = made if form.dtype == dtype else call_before(before, aten.to.dtype, made, getattr(torch, dtype))
    if layers := [part.layer for part in parts if part.layer]:
        weight, bias = (torch.stack(each).flatten(1) for each in zip(*layers, strict=True))
        made = call_before(before, aten.reshape.default, made, [-1, len(parts), 1])
        made = call_before(before, aten.mul.Tensor, made, draft.add_weight(weight))
        made = call_before(before, aten.add.Tensor, made, draft.add_weight(bias)) if bias.any() else made
    shape = [-1, len(parts), form.width] if layers else [-1, len(columns)]
    return made if shape == sizes else reshaped(before, made, sizes)
