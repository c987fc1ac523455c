"""Cuts a Program into stages, so that an operator which a back end lacks costs its own stage and not the model."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from torch import fx

from serrate.engine.backends import Backend
from serrate.engine.stage import Stage
from serrate.graph.lookup import lookup
from serrate.graph.nodes import INPUT, aten, calls, upstream, value
from serrate.graph.operators import ARITHMETIC
from serrate.graph.program import Program
from serrate.graph.sensitivity import pinned_in, rounds
from serrate.graph.traits import Kind, kind_of

_ON_SIZES = frozenset(ARITHMETIC.values())


def partition(
    program: Program, backends: Sequence[Backend], apart: Callable[[fx.Node], Hashable] = lambda _: None
) -> list[tuple[Stage, Backend]]:
    """In an order that they can run in. A node goes to the first back end that takes it, and the last takes any.

    The last is eager torch, so it also gets all arithmetic on the way to a step.
    Nodes for which `apart` differs are never in one stage.
    """
    sizes, pinned = _sizes_of_inputs(program), pinned_in(program.graph)
    chosen: dict[fx.Node, Backend] = {}
    for node in calls(program.graph):
        if node.target is operator.getitem:
            chosen[node] = chosen[node.all_input_nodes[0]]
        elif node in pinned and rounds(node):
            chosen[node] = backends[-1]
        elif node not in sizes:
            chosen[node] = next(backend for backend in backends if backend.refusal(node) is None)
    early = upstream(program.graph, [node for node in chosen if value(node).per_request])
    groups = _groups(chosen, early, apart)
    dense = [group for group in groups if group[0].target is not lookup]
    for group in dense if any(chosen[group[0]] is backends[-1] for group in dense) else ():
        if not any(kind_of(node) is Kind.PRODUCT for node in group):  # it would gain less than the hand-over costs
            chosen |= dict.fromkeys(group, backends[-1])
    return [(_stage(program, group, sizes), chosen[group[0]]) for group in _groups(chosen, early, apart)]


def _sizes_of_inputs(program: Program) -> set[fx.Node]:
    """Each stage works these out for itself, so that stages hand each other only tensors."""
    sizes: set[fx.Node] = set()
    for node in calls(program.graph):
        sources = node.all_input_nodes
        if (node.target is aten.sym_size.int and INPUT in sources[0].meta) or (
            node.target in _ON_SIZES and sizes.issuperset(sources)
        ):
            sizes.add(node)
    return sizes


def _groups(
    chosen: dict[fx.Node, Backend], early: set[fx.Node], apart: Callable[[fx.Node], Hashable]
) -> list[list[fx.Node]]:
    """Lookups come first, then the `early` nodes, which run once for each request, and then the rest.

    Within each phase, a node's depth is the most changes of stage on a path to it. So no group can depend on itself
    through another.
    """
    keys: dict[fx.Node, tuple[int, Hashable]] = {}
    depths: dict[fx.Node, int] = {}
    groups: dict[tuple[int, int, Hashable], list[fx.Node]] = defaultdict(list)
    for node, backend in chosen.items():
        if node.target is lookup:
            keys[node] = 0, (id(backend), value(node).per_request, apart(node))
        elif node.target is operator.getitem:
            keys[node] = keys[node.all_input_nodes[0]]
        else:
            keys[node] = 1 if node in early else 2, (id(backend), value(node).per_request, apart(node))
        phase, kind = keys[node]
        sources = [source for source in node.all_input_nodes if source in keys and keys[source][0] == phase]
        depths[node] = max((depths[source] + (keys[source] != keys[node]) for source in sources), default=0)
        groups[phase, depths[node], kind].append(node)
    return [groups[key] for key in sorted(groups, key=lambda key: key[:2])]


def _stage(program: Program, group: list[fx.Node], sizes: set[fx.Node]) -> Stage:
    own, waiting = set(group), list(group)
    while waiting:
        fresh = (sizes & set(waiting.pop().all_input_nodes)) - own
        own |= fresh
        waiting += fresh
    outputs = tuple(node for node in group if not own.issuperset(node.users))
    return Stage(program, tuple(node for node in program.graph.nodes if node in own), outputs)
