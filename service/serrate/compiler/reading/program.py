"""An archive as a Program that computes what the model does, operator for operator."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from serrate.compiler.reading.graph import GraphReader
from serrate.compiler.reading.inputs import NAMING, Inputs
from serrate.compiler.reading.limits import with_limits
from serrate.compiler.reading.operators import Operators
from serrate.compiler.reading.outputs import read_outputs
from serrate.compiler.reading.quantised import QuantisedCollections
from serrate.compiler.reading.torchrec_ir import Placeholders
from serrate.core.report import Note
from serrate.errors import LoadError
from serrate.graph.nodes import INPUT, WEIGHT, aten, packet, remove_dead
from serrate.graph.program import Program
from serrate.graph.pt2.archive import Archive
from serrate.graph.traits import Kind, kind_of


class Exported(NamedTuple):
    program: Program
    mapped: dict[str, Tensor]
    """The tables. They still lie in the archive, unchecked, so that a model of any size can be prepared."""


def read_program(archive: Archive, operators: Operators | None = None) -> Exported:
    export, graph = archive.export, fx.Graph()
    weights: dict[str, Any] = {}
    inputs = Inputs(export, graph)
    lowerings = Placeholders(archive).lowerings | QuantisedCollections(archive, weights).lowerings
    reader = GraphReader(graph, weights, export.graph_module.graph, lowerings)
    outputs = read_outputs(export.graph_module, graph, reader.read(inputs.nodes, operators or Operators()))
    remove_dead(graph)
    _require_named_lists(graph)
    memory, mapped = archive.map(), {}
    for node in graph.nodes:
        if WEIGHT in node.meta and (name := node.meta[WEIGHT]) not in weights:
            stored = archive.stored(name)
            if _is_table(node) and len(stored.shape) == 2 and stored.bytes and archive.can_map(stored):
                count, start = math.prod(stored.shape), archive.start_of(stored)
                mapped[name] = torch.frombuffer(memory, dtype=stored.dtype, count=count, offset=start).view(
                    stored.shape
                )
            weights[name] = mapped[name] if name in mapped else archive.read(stored)
    signature = with_limits(inputs.signature, archive)
    notes = tuple(Note("read", warning, warning=True) for warning in inputs.warnings)
    return Exported(Program(graph, signature, weights, tuple(outputs), notes=notes), mapped)


def _is_table(weight: fx.Node) -> bool:
    readers = [user for user in weight.users if user.args and user.args[0] is weight]
    return any(kind_of(n) is Kind.BAG or packet(n) in (aten.embedding, aten.index, aten.index_select) for n in readers)


def _require_named_lists(graph: fx.Graph) -> None:
    for node in graph.nodes:
        offsets = node.args[2] if kind_of(node) is Kind.BAG and len(node.args) > 2 else None
        if isinstance(offsets, fx.Node) and INPUT in offsets.meta and offsets.meta[INPUT].part == "dense":
            raise LoadError(f"a plain tensor gives an embedding bag its offsets: {NAMING}")
