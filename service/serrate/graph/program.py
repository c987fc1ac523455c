"""A model as one graph, whose inputs are found by name."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from torch import Tensor, fx

from serrate.core.report import Note
from serrate.core.signature import Signature
from serrate.graph.lookup import Lookup, lookups_in
from serrate.graph.nodes import WEIGHT, placeholder, remove_dead
from serrate.graph.outputs import OutputSpec
from serrate.graph.tables.table import Table


class Results(NamedTuple):
    """What a graph returns."""

    tensors: tuple[fx.Node, ...]
    flags: tuple[fx.Node, ...]
    """One for each guard: where its index was out of range."""


@dataclass(frozen=True)
class Program:
    """Nobody changes a Program's graph. A pass edits a `Draft` of it."""

    graph: fx.Graph
    signature: Signature
    weights: Mapping[str, Any]
    """Tensors, and the graphs of a condition's branches."""
    outputs: tuple[OutputSpec, ...]
    shared: frozenset[str] = frozenset()
    """It is only for batches in which every request shares these features."""
    notes: tuple[Note, ...] = ()
    example_rows: int = 0
    """The size of the batch that its values' shapes are for."""
    small_tables: frozenset[str] = frozenset()
    """Those whose values a pass has counted on to be small."""

    @property
    def results(self) -> Results:
        return results_of(self.graph)

    @property
    def lookups(self) -> list[Lookup]:
        return [lookup for node in self.graph.nodes for lookup in lookups_in(node)]

    @property
    def tables(self) -> list[Table]:
        """Those that its lookups read."""
        return list(dict.fromkeys(lookup.table for lookup in self.lookups))

    @property
    def graph_weights(self) -> list[str]:
        """Those that operators other than lookups read."""
        return [node.meta[WEIGHT] for node in self.graph.nodes if WEIGHT in node.meta]

    def noting(self, *notes: Note) -> Self:
        return replace(self, notes=(*self.notes, *notes))


class Draft:
    """A copy of a Program's graph that may be changed. Its nodes keep their names and their `meta`."""

    def __init__(self, program: Program) -> None:
        self._program, self.graph, self.weights = program, copy_of(program.graph), dict(program.weights)

    def add_weight(self, tensor: Tensor) -> fx.Node:
        name = next(name for number in range(len(self.weights), 1 << 62) if (name := f"#{number}") not in self.weights)
        self.weights[name] = tensor
        return placeholder(self.graph, **{WEIGHT: name})

    def finish(self, **changes: Any) -> Program:
        remove_dead(self.graph)
        return replace(self._program, graph=self.graph, weights=self.weights, **changes)


def results_of(graph: fx.Graph) -> Results:
    returned: Any = graph.output_node().args[0]
    return Results(*map(tuple, returned))


def set_results(graph: fx.Graph, results: Results) -> None:
    graph.output_node().args = (tuple(results),)


def copy_of(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy
