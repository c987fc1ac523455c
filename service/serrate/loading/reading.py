"""The first half of loading: an archive into a graph that computes what the model does, with its weights."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import fx

from serrate.engine.program import Tap
from serrate.engine.tables import Place
from serrate.errors import LoadError
from serrate.loading import ir
from serrate.loading.archive import Progress, open_archive
from serrate.loading.graph import GraphReader
from serrate.loading.guards import insert_guards
from serrate.loading.inputs import Inputs
from serrate.loading.nodes import FEED, remove_dead
from serrate.loading.operators import Operators
from serrate.loading.outputs import read_outputs
from serrate.loading.simplify import allow_empty_permutes, remove_harmless_writes
from serrate.loading.weights import attach_weights
from serrate.signature import IdCount, Signature


@dataclass
class Draft:
    """A model on its way to an engine. The later steps refine it in place."""

    graph: fx.Graph
    signature: Signature
    taps: list[Tap]
    tables: dict[str, Place]
    identity: str
    torch_version: str
    warnings: list[str]

    def drop_needless_id_counts(self) -> None:
        """serrate's own lookups take any number of ids, so a bound matters only where something else reads them."""
        own = (ir.key_values, ir.key_offsets)
        feeds = [node for node in self.graph.nodes if FEED in node.meta and node.meta[FEED].part != "dense"]
        read = {node.meta[FEED].features for node in feeds if any(user.target not in own for user in node.users)}
        kept: tuple[IdCount, ...] = tuple(bound for bound in self.signature.shapes.id_counts if bound.features in read)
        self.signature = replace(self.signature, shapes=replace(self.signature.shapes, id_counts=kept))


def read_model(path: Path, cache_dir: Path | None, progress: Progress | None) -> Draft:
    with open_archive(path, progress) as archive:
        export, graph = archive.export, fx.Graph()
        inputs = Inputs(export, graph)
        reader = GraphReader(graph, export.graph_module.graph, ir.Placeholders(archive).lowerings)
        taps = read_outputs(export.graph_module, graph, reader.read(inputs.nodes, Operators()))
        remove_harmless_writes(graph)
        allow_empty_permutes(graph)
        remove_dead(graph)
        tables = attach_weights(graph, archive, cache_dir)
    insert_guards(graph)
    draft = Draft(graph, inputs.signature, taps, tables, archive.identity, export.torch_version, inputs.warnings)
    draft.drop_needless_id_counts()
    for bound in draft.signature.shapes.id_counts:
        if bound.max == 0:
            raise LoadError(f"its example had no ids in {bound.argument!r}, so it takes none: use serrate.export")
    return draft
