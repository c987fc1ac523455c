"""A stage: some of a Program's nodes, which one back end runs as a whole."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import fx

from serrate.graph.nodes import WEIGHT, nodes_in, value
from serrate.graph.program import Program


@dataclass(frozen=True)
class Stage:
    program: Program
    nodes: tuple[fx.Node, ...]
    """In the graph's order. Either all of them are lookups, or none is."""
    outputs: tuple[fx.Node, ...]

    @cached_property
    def inputs(self) -> tuple[fx.Node, ...]:
        return tuple(node for node in self._sources if WEIGHT not in node.meta)

    @cached_property
    def weights(self) -> dict[fx.Node, Any]:
        return {node: self.program.weights[node.meta[WEIGHT]] for node in self._sources if WEIGHT in node.meta}

    def graph(self) -> fx.Graph:
        """By itself. It takes the weights and then the inputs, and its names follow from its structure alone."""
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"x{at}") for at, node in enumerate((*self.weights, *self.inputs))}
        for node in self.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs, f"x{len(copies)}")
        graph.output(tuple(copies[node] for node in self.outputs))
        return graph

    @cached_property
    def _sources(self) -> list[fx.Node]:
        own = set(self.nodes)
        return list(
            dict.fromkeys(source for node in self.nodes for source in node.all_input_nodes if source not in own)
        )


def has_fixed_shapes(node: fx.Node) -> bool:
    """Whether the number of rows alone decides the shape of its results and its operands."""
    involved: Iterable[fx.Node] = (node, *nodes_in((node.args, node.kwargs)))
    return all(is_fixed(each) for each in involved if value(each).dtype or each is node)


def is_fixed(node: fx.Node) -> bool:
    """Likewise of its result alone."""
    axis = value(node).axis
    return axis.kind in ("row", "constant") and not axis.mask
