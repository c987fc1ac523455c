"""The graph as it was exported, before any pass or back end, on the tables as the server holds them. Audits run it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from serrate.graph.nodes import WEIGHT, argument, aten, call_before, packet, value
from serrate.graph.private import parameters
from serrate.graph.program import Draft, Program
from serrate.graph.tables.matrices import Matrix
from serrate.graph.tables.overlay import Overlay, TablePlace, changes_to, rows_by_table
from serrate.graph.traits import Kind, kind_of

MAX_NUMBERS = 1 << 24
"""In one read of a table. A graph that reads all of a large one is not worth the memory."""


@dataclass(frozen=True)
class HeldTable:
    """Stands among a Program's weights for a table, which lies in a matrix with its changed rows over it."""

    matrix: Matrix
    place: TablePlace
    is_shrunk: bool

    def rows_for(self, ids: Tensor) -> Tensor:
        """(1 + ids, columns) in the archive's format. The first is a spare, which a bag's padding points to."""
        if ids.numel() * self.place.width > MAX_NUMBERS:
            raise MemoryError("the graph reads too many of a table's rows")
        places = torch.nn.functional.pad(ids.flatten().long() % self.place.rows, (1, 0)) + self.place.first_row
        return self.matrix.take(places) if self.is_shrunk else self.matrix.held_rows(places)


class ExportedGraph:
    """Each read of a table runs its own operator, but on only the rows that it names, so no table is copied."""

    def __init__(
        self, program: Program, places: Sequence[TablePlace], matrices: Sequence[Matrix], shrunk: frozenset[str]
    ) -> None:
        draft, self._matrices, self._shrunk = Draft(program), matrices, shrunk
        self._places = [place for place in places if is_read_by_ids(program, place.name)]
        self._others = [place for place in places if place not in self._places]
        for place in self._places:
            for node in readers_of(draft.graph, place.name):
                _read_held_rows(node, place)
        self._program = draft.finish()

    def can_follow(self, overlays: Sequence[Overlay]) -> bool:
        """Not where they change a table that it also reads whole, as a tied output layer does."""
        return not any(rows_by_table({at: rows.places for at, rows in own.items()}, self._others) for own in overlays)

    def under(self, overlays: Sequence[Overlay]) -> Program:
        """With those changed rows, whichever ones serve by the time that it runs."""
        matrices = [replace(matrix, changed=changes_to(at, overlays)) for at, matrix in enumerate(self._matrices)]
        held: Mapping[str, HeldTable] = {
            place.name: HeldTable(matrices[place.matrix], place, place.name in self._shrunk) for place in self._places
        }
        return replace(self._program, weights={**self._program.weights, **held})


def readers_of(graph: fx.Graph, weight: str) -> list[fx.Node]:
    return [
        user for node in graph.find_nodes(op="placeholder") if node.meta.get(WEIGHT) == weight for user in node.users
    ]


def is_read_by_ids(program: Program, weight: str) -> bool:
    """Whether the graph has that weight, and needs only its size and the rows that some ids name."""
    readers = readers_of(program.graph, weight)
    return bool(readers) and all(
        node.all_input_nodes[0].meta.get(WEIGHT) == weight and (node.target is aten.sym_size.int or _ids_of(node))
        for node in readers
    )


def _ids_of(node: fx.Node) -> fx.Node | None:
    args: Any = node.args
    ids: fx.Node | None = None
    if node.target is aten.embedding.default or kind_of(node) is Kind.BAG:
        ids = None if argument(node, "compressed_indices_mapping") else args[1]
    elif node.target is aten.index_select.default and args[1] in (0, -2):
        ids = args[2]
    elif node.target is aten.index.Tensor and len(args[1]) == 1:
        ids = args[1][0]
    return ids if ids and value(ids).dtype not in ("bool", "uint8") else None


def _read_held_rows(node: fx.Node, place: TablePlace) -> None:
    table = node.all_input_nodes[0]
    if (ids := _ids_of(node)) is None:  # it asks for a size
        node.replace_input_with(table, call_before(node, _blank, place.rows, place.width))
        return
    padding = argument(node, "padding_idx") if kind_of(node) is Kind.BAG else None
    padding = None if padding is None or (padding == -1 and packet(node) is not aten.embedding_bag) else padding
    rows = call_before(node, HeldTable.rows_for, table, ids)
    positions = call_before(node, _positions, ids, None if padding is None else padding % place.rows)
    at = 2 if node.target is aten.index_select.default else 1
    node.update_arg(0, rows)
    node.update_arg(at, [positions] if node.target is aten.index.Tensor else positions)
    if padding is not None:
        at = [each.name for each in parameters(node.target)].index("padding_idx")
        node.update_arg(at, 0) if at < len(node.args) else node.update_kwarg("padding_idx", 0)


def _positions(ids: Tensor, padding: int | None) -> Tensor:
    """Where each id's row is in `rows_for(ids)`."""
    positions = torch.arange(1, ids.numel() + 1, dtype=ids.dtype).view(ids.shape)
    return positions if padding is None else positions.masked_fill(ids == padding, 0)


def _blank(rows: int, width: int) -> Tensor:
    """It has that shape, and takes no memory."""
    return torch.empty((), dtype=torch.uint8).expand(rows, width)
