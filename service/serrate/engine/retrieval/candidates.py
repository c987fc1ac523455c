"""Scores candidates that were sent by key from the items' values that a retrieval holds.

The user's side then runs once for each request, the items' side not at all, and only the rest for each row.
"""

from collections.abc import Callable, Sequence

from serrate.core.dense import with_blocks
from serrate.core.items.stored import Items
from serrate.core.rows import Array, Ints, Rows
from serrate.engine.plan import SHARED_FROM_ROWS
from serrate.engine.retrieval.towers import Towers
from serrate.engine.retrieval.values import Block
from serrate.engine.route import Route
from serrate.engine.subgraph import checks_of, cut_out
from serrate.graph.nodes import INPUT, value
from serrate.graph.program import Program


class PairRoutes:
    """A model's graph, cut where its two sides end. The pairs' route reads the sides as further dense features."""

    def __init__(self, towers: Towers, route: Callable[[Program], Route]) -> None:
        self.towers, program = towers, towers.program
        self._of_user = of_user = [node for node in towers.of_user if INPUT not in node.meta]
        self.places = [at for at, node in enumerate(towers.of_items) if INPUT not in node.meta]
        """Of the values that it reads, among those that are held."""
        self.shared = frozenset[str]().union(*(value(node).features for node in of_user))
        sides = [*of_user, *(towers.of_items[at] for at in self.places)]
        self.pairs = route(cut_out(program, sides, program.results.tensors, checks_of(program), program.outputs))

    def with_sides(self, rows: Rows, of_items: Sequence[Array]) -> Rows:
        """What `pairs` reads. `of_items` have an entry for each row."""
        users = rows.first_rows()
        found = self.towers.user_tower(len(users), lambda: users, {})
        of_user = [found[node].numpy().repeat(rows.requests or len(rows), 0) for node in self._of_user]
        dense = with_blocks(rows.dense, [*of_user, *of_items])
        return Rows(rows.values, rows.weights, rows.lengths, rows.features, rows.index, dense)


class Candidates:
    """For one revision."""

    def __init__(self, routes: PairRoutes, items: Items, blocks: Sequence[Block]) -> None:
        self.route, self._routes, self._names = routes.pairs, routes, items.names
        self._blocks = [(block, [block.values[at].numpy() for at in routes.places]) for block in blocks if block.values]

    def with_sides(self, rows: Rows) -> Rows | None:
        """What `route` reads. None unless all the rows are whole items of this revision, for shared users."""
        if rows.items is None or rows.items.names != self._names or not self._routes.shared <= rows.shared:
            return None
        if len(rows) < SHARED_FROM_ROWS * len(rows.requests or [0]):
            return None
        values = self._values_at(rows.items.positions)
        return None if values is None else self._routes.with_sides(rows, values)

    def _values_at(self, positions: Ints) -> list[Array] | None:
        """None where one has none, as the stand-in for an unknown key may not."""
        first, held = self._blocks[0]
        found = [values.take(positions, 0, mode="clip") for values in held]
        missing = positions >= len(first.current)
        for block, held in self._blocks[1:]:  # a later one has the newer values
            rows = positions - block.start
            places = rows if block.rows is None else block.rows.searchsorted(rows)
            at = ((places >= 0) & (places < len(block.current))).nonzero()[0]
            at = at if block.rows is None else at[block.rows[places[at]] == rows[at]]
            for own, values in zip(found, held, strict=True):
                own[at] = values[places[at]]
            missing[at] = False
        return None if missing.any() else found
