"""An archive as a Program that computes what the model does, operator for operator."""

import math
from collections.abc import Collection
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
from serrate.graph.pt2.archive import Archive, Stored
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
    stored, mapped = _read_weights(archive, graph, weights.keys())
    weights |= stored
    signature = with_limits(inputs.signature, archive)
    notes = tuple(Note("read", warning, warning=True) for warning in inputs.warnings)
    return Exported(Program(graph, signature, weights, tuple(outputs), notes=notes), mapped)


def _read_weights(
    archive: Archive, graph: fx.Graph, known: Collection[str]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Those of the graph, and the mapped ones among them. One that is tied to a table shares its memory here too."""
    nodes = [node for node in graph.nodes if WEIGHT in node.meta and node.meta[WEIGHT] not in known]
    stored = {node.meta[WEIGHT]: archive.stored(node.meta[WEIGHT]) for node in nodes}
    read_by_ids = {node.meta[WEIGHT] for node in nodes if _is_table(node)}
    storages: dict[str, Tensor | None] = {stored[name].entry.filename: None for name in read_by_ids}
    memory, mapped = archive.map(), dict[str, Tensor]()
    for name, own in stored.items():
        if name in read_by_ids and len(own.shape) == 2 and own.bytes and archive.can_map(own):
            count, start = math.prod(own.shape), archive.start_of(own)
            mapped[name] = torch.frombuffer(memory, dtype=own.dtype, count=count, offset=start).view(own.shape)
            start -= own.offset * own.dtype.itemsize
            size = min(own.entry.file_size, len(memory) - start)
            storages[own.entry.filename] = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=start)

    def read(own: Stored) -> Tensor:
        if not own.bytes or (entry := own.entry.filename) not in storages:
            return archive.read(own)
        if (storage := storages[entry]) is None:
            storage = storages[entry] = archive.storage_of(own)
        return own.view_of(storage)

    return {name: mapped[name] if name in mapped else read(own) for name, own in stored.items()}, mapped


def _is_table(weight: fx.Node) -> bool:
    readers = [user for user in weight.users if user.args and user.args[0] is weight]
    return any(kind_of(n) is Kind.BAG or packet(n) in (aten.embedding, aten.index, aten.index_select) for n in readers)


def _require_named_lists(graph: fx.Graph) -> None:
    for node in graph.nodes:
        offsets = node.args[2] if kind_of(node) is Kind.BAG and len(node.args) > 2 else None
        if isinstance(offsets, fx.Node) and INPUT in offsets.meta and offsets.meta[INPUT].part == "dense":
            raise LoadError(f"a plain tensor gives an embedding bag its offsets: {NAMING}")
