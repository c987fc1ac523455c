"""Takes apart work on concatenated values, so that the share of a value that repeats is done only once.

A value repeats where it is broadcast along a sequence, as a candidate is along a history, and where it is shared.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial, reduce
from itertools import groupby

import torch
from torch import Tensor, fx

from serrate.compiler.analysis.facts import facts
from serrate.compiler.passes.editing import (
    cat_dim,
    is_plain,
    joined,
    linear_weights,
    replace_node,
    reshaped,
    sizes_of,
    unreshaped,
)
from serrate.compiler.passes.layers import linear
from serrate.compiler.passes.magnitudes import small_values
from serrate.compiler.passes.positions import Narrowing, Span, operand_dims, span_read_by
from serrate.graph.lookup import lookups_in
from serrate.graph.nodes import argument, aten, call_before, calls, upstream
from serrate.graph.program import Draft, Program
from serrate.graph.sensitivity import pinned_in
from serrate.graph.traits import Kind, kind_of
from serrate.graph.values import ROW

_SIGNS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}
_LEAST_SHARED_INPUTS = 32  # fewer cost less to multiply than their result does to spread and add


def split_layers(program: Program, shared: frozenset[str] = frozenset()) -> Program:
    """`linear(cat([a, b]))` becomes `linear(a) + linear(b)`, where one of the two repeats."""
    draft, changed, small_tables = Draft(program), False, program.small_tables
    pinned, small = pinned_in(draft.graph), partial(small_values, program)
    for node in reversed(calls(draft.graph)):
        if node in pinned or not (weights := linear_weights(node)):
            continue
        source = node.all_input_nodes[0]
        source = whole if sizes_of(whole := unreshaped(source))[-1:] == sizes_of(source)[-1:] else source
        parts, flat = _parts(source), len(facts(source).shape) == 2 and facts(source).axis == ROW
        widths = [math.prod(facts(part).shape[1 if flat else -1 :]) for part in parts]
        terms = _terms(parts, weights[0].split(widths, 1), flat, small)
        groups: dict[tuple[tuple[int, ...], bool], list[fx.Node]] = defaultdict(list)
        once = [term for term in terms if shared and facts(term).features <= shared]
        once = once if sum(terms[term].shape[1] for term in once) >= _LEAST_SHARED_INPUTS else []
        for term in terms:
            leading = (-1,) if flat else tuple(sizes_of(term)[:-1])
            groups[leading, term in once].append(term)
        full = tuple(sizes_of(source)[:-1])
        if (len(groups) == 1 and len(terms) == len(parts)) or all(leading != full for leading, _ in groups):
            continue
        folded = [part for part in parts if part.target in _SIGNS and part not in terms]
        small_tables |= {each.table.name for source in upstream(draft.graph, folded) for each in lookups_in(source)}
        layers: list[fx.Node] = []
        for leading, is_shared in sorted(
            groups, key=lambda key: (not key[1], -math.prod(key[0]))
        ):  # the smallest first
            own = groups[leading, is_shared]
            given = joined(node, [reshaped(node, each, [*leading, terms[each].shape[1]]) for each in own], -1)
            weight = torch.cat([terms[each] for each in own], 1)
            layers.append(linear(draft, node, given, weight, None if layers else weights[1]))
        total = reduce(partial(call_before, node, aten.add.Tensor), reversed(layers))
        replace_node(node, total if list(full) == sizes_of(node)[:-1] else reshaped(node, total, sizes_of(node)))
        changed = True
    return draft.finish(small_tables=small_tables) if changed else program


def _parts(node: fx.Node, flat: bool | None = None) -> list[fx.Node]:
    """The values that lie side by side along its last dimension or, where it is `flat`, in each of its rows."""
    known = facts(node)
    flat = len(known.shape) == 2 and known.axis == ROW if flat is None else flat
    if flat and node.target is aten.reshape.default and facts(node.all_input_nodes[0]).axis == ROW:
        return _parts(node.all_input_nodes[0], flat)
    if cat_dim(node) != (1 if flat else len(known.shape) - 1):
        return [node]
    return [part for operand in argument(node, "tensors") for part in _parts(operand, flat)]


def _terms(
    parts: list[fx.Node], weights: tuple[Tensor, ...], flat: bool, small: Callable[[list[str]], set[str]]
) -> dict[fx.Node, Tensor]:
    """Each value's weight. A sum of two small parts goes into their weights, and a broadcast is left for later."""
    terms: dict[fx.Node, Tensor] = {}
    for part, weight in zip(parts, weights, strict=True):
        shares = [(part, weight)]
        if part.target in _SIGNS and not part.kwargs and len(part.all_input_nodes) == len(part.args) == 2:
            first, second = part.all_input_nodes
            alike = all(each in parts and facts(each).shape == facts(part).shape for each in (first, second))
            if alike and len(small([first.name, second.name])) == 2:
                shares = [(first, weight), (second, weight * _SIGNS[part.target])]
        for node, share in shares:
            term = node if flat else _unbroadcast(node)
            terms[term] = terms[term] + share if term in terms else share
    return terms


def _unbroadcast(node: fx.Node) -> fx.Node:
    if kind_of(node) is not Kind.EXPAND or not is_plain(source := node.all_input_nodes[0]):
        return node
    old, new = sizes_of(source), sizes_of(node)
    if len(old) != len(new) or old[-1] != new[-1] or facts(source).axis != facts(node).axis:
        return node
    return source if all(size in (1, other) for size, other in zip(old, new, strict=True)) else node


def split_positions(program: Program, shared: frozenset[str]) -> Program:
    """Where a candidate is appended to a shared history, position-wise layers run on each of the two apart."""
    draft = Draft(program)
    for node in reversed(calls(draft.graph)):
        if (dim := cat_dim(node)) is None:
            continue
        spans, start = [], 0
        for _, run in groupby(argument(node, "tensors"), lambda part: facts(part).features <= shared):
            spans.append(Span(start, sum(facts(part).shape[dim] for part in run)))
            start += spans[-1].length
        region = _position_wise_from(node, dim, shared) if len(spans) > 1 else {}
        if any(kind_of(each) is Kind.PRODUCT for each in region):
            _rejoin(draft, region, spans)
            return draft.finish()
    return program


def _position_wise_from(cat: fx.Node, dim: int, shared: frozenset[str]) -> dict[fx.Node, int]:
    """The nodes that keep its positions apart and add only shared values to them, with the dimension of those."""
    region = {cat: dim}
    for node in calls(cat.graph):
        sources = node.all_input_nodes
        inside = {each: region[each] for each in sources if each in region}
        if inside and all(each in region or facts(each).features <= shared for each in sources):
            for own in range(len(facts(node).shape)):
                if inside.items() <= (operand_dims(node, own) or {}).items():
                    region[node] = own
    return region


def _rejoin(draft: Draft, region: dict[fx.Node, int], spans: list[Span]) -> None:
    """Each reader outside the region gets the spans side by side or, if it takes only some positions, just those."""
    outside = {user for node in region for user in node.users} - region.keys()
    narrowings: dict[Span, Narrowing] = {}
    for reader in [each for each in draft.graph.nodes if each in outside]:  # a later one may use an earlier one's nodes
        for node in (each for each in reader.all_input_nodes if each in region):
            dim, read = region[node], span_read_by(reader)
            wanted = [read[1]] if read and read[0] == dim else spans
            for span in wanted:
                narrowings.setdefault(span, Narrowing(draft, reader, region, span)).before = reader
            made = joined(reader, [narrowings[span].part(node, dim) for span in wanted], dim)
            if wanted is spans:
                reader.replace_input_with(node, made)
            else:
                reader.replace_all_uses_with(reshaped(reader, made, sizes_of(reader)))
