"""Which values are small whatever a request holds, so that a rewrite may let them cancel."""

import operator
from collections.abc import Iterable

import torch
from torch import Tensor, fx

from serrate.graph.lookup import Lookup, lookup, lookups_in
from serrate.graph.nodes import WEIGHT, aten, operator_of, packet, upstream, value
from serrate.graph.program import Program
from serrate.graph.sensitivity import rounds
from serrate.graph.tables.formats import FORMATS
from serrate.graph.traits import Kind, kind_of

_SMALL = 16
MOST_IN_A_DELTA = 16 * _SMALL
"""For a table that was found small. It leaves room for training to go on, and costs four bits at the most."""
_ROWS_AT_ONCE = 1 << 14  # since a table may be larger than the memory
_SQUASHING = (aten.sigmoid, aten.tanh, aten.softmax, aten._softmax, aten.gru, aten.lstm)
_NORMS = (aten.layer_norm, aten.rms_norm)
_GENTLE = (aten.add, aten.sub, aten.mul, aten.mean, aten.sum, aten.gelu, aten.silu, aten.prelu, aten.leaky_relu)


def small_values(program: Program, asked: Iterable[str]) -> set[str]:
    """Those of the named values that are made of small weights and of masks, with no number from a request left."""
    small = set[fx.Node]()
    names = set(asked)
    needed = upstream(program.graph, [node for node in program.graph.nodes if node.name in names])
    for node in (node for node in program.graph.nodes if node in needed):
        if WEIGHT in node.meta:
            weight = program.weights[node.meta[WEIGHT]]
            is_small = (
                isinstance(weight, Tensor) and weight.layout is torch.strided and all(map(_is_small, _parts(weight)))
            )
        elif node.target is lookup:
            is_small = all(_reads_small_rows(each, program) for each in lookups_in(node))
        else:
            is_small = node.op != "output" and (value(node).dtype == "bool" or _keeps_small(node, small))
        small.update([node] * is_small)
    return {node.name for node in small} & names


def _keeps_small(node: fx.Node, small: set[fx.Node]) -> bool:
    if node.op != "call_function" or packet(node) in _SQUASHING:
        return node.op == "call_function"
    sources = node.all_input_nodes
    if packet(node) in _NORMS:
        return small.issuperset(sources[1:])
    if packet(node) is aten.embedding or kind_of(node) in (Kind.GATHER, Kind.RESHAPE, Kind.EXPAND, Kind.SLICE):
        return sources[0] in small
    only_picks = not rounds(node) and (operator_of(node).startswith("aten.") or node.target is operator.getitem)
    is_gentle = only_picks or packet(node) in _GENTLE or kind_of(node) is Kind.PRODUCT
    constants = [each for each in node.args if isinstance(each, int | float)]
    return is_gentle and small.issuperset(sources) and all(abs(each) <= _SMALL for each in constants)


def _reads_small_rows(spec: Lookup, program: Program) -> bool:
    parts = map(FORMATS[spec.table.format].as_held, _parts(program.weights[spec.table.name]))
    return not spec.weighted and all(map(_is_small, parts))


def _parts(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(_ROWS_AT_ONCE) if weight.dim() else (weight,)


def _is_small(numbers: Tensor) -> bool:
    return not numbers.is_quantized and not numbers.is_complex() and bool((numbers.float().abs() <= _SMALL).all())
