"""Decides whether a model ranks candidates from its items' held values: it checks that way, and times it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from time import thread_time

import numpy as np

from serrate.core.items.join import Join
from serrate.core.items.stored import Items
from serrate.core.rows import Scores, join
from serrate.core.samples import sample
from serrate.engine.engine import Engine
from serrate.engine.plan import Plan
from serrate.engine.retrieval.candidates import PairRoutes
from serrate.engine.retrieval.towers import Towers
from serrate.engine.route import Route
from serrate.engine.subgraph import checks_of
from serrate.graph.nodes import calls, upstream
from serrate.graph.program import Program
from serrate.graph.scores import agree
from serrate.graph.traits import Kind, kind_of

log = logging.getLogger(__name__)

_ROWS, _USERS, _TURNS = 400, 2, 5
_CLEAR_GAIN = 0.8  # a trial's values are in the processor's cache, and a request's are not


@dataclass(frozen=True)
class PairTrial:
    """It runs the plan's routes, so it must be over before the model serves."""

    plan: Plan
    route: Callable[[Program], Route]
    tolerance: float
    must_gain: bool

    @staticmethod
    def may_pay(towers: Towers) -> bool:
        """Whether the items' side has a layer. A graph that checks its own values is left whole."""
        graph = towers.program.graph
        layers = {node for node in calls(graph) if kind_of(node) is Kind.PRODUCT}
        return not layers.isdisjoint(upstream(graph, towers.of_items)) and not checks_of(towers.program)

    def routes_for(self, towers: Towers, items: Items) -> PairRoutes | None:
        try:
            if self._passes(routes := PairRoutes(towers, self.route), items):
                log.info("candidates by key are scored from the items' held values")
                return routes
        except Exception as error:  # it costs only speed
            log.info("candidates by key run the whole model: %.200r", error)
        return None

    def _passes(self, routes: PairRoutes, items: Items) -> bool:
        """For a batch of a few made-up users, each with some of the items."""
        rng, signature = np.random.default_rng(0), routes.towers.program.signature
        positions = rng.choice(np.flatnonzero(items.alive), signature.shapes.nearest(_ROWS))
        of_user, parts = Join(items, signature).for_one_row, np.array_split(positions, min(_USERS, len(positions)))
        rows = join([of_user(sample(signature, rng, 1), own) for own in parts])
        values = routes.towers.item_values(items, positions)
        held = [values[at].numpy() for at in routes.places]
        usual, cut = Engine(self.plan), Engine(Plan.of(routes.pairs))
        ways = (lambda: usual.score(rows)), (lambda: cut.score(routes.with_sides(rows, held)))
        if not agree(ways[0](), ways[1](), self.tolerance):
            return False
        before, after = np.min([list(map(_seconds, ways)) for _ in range(_TURNS)], 0)
        return not self.must_gain or bool(after < _CLEAR_GAIN * before)


def _seconds(call: Callable[[], Scores]) -> float:
    start = thread_time()
    call()
    return thread_time() - start
