"""Native routes for parts of a two-tower model: its users' side, and its pairs. Each is verified as a model is."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx

from serrate.core.items.join import Join
from serrate.core.items.stored import Items
from serrate.core.rows import Array, FlaggedRows, Rows, join
from serrate.core.samples import sample
from serrate.engine.device import CPU
from serrate.engine.engine import Engine, Staged
from serrate.engine.fallbacks import EAGER
from serrate.engine.plan import Plan
from serrate.engine.retrieval.candidates import PairRoutes
from serrate.engine.retrieval.towers import Towers
from serrate.engine.routing import Recipe, Router, route_by
from serrate.engine.subgraph import Subgraph, checks_of, cut_out
from serrate.engine.tuner import Tuner
from serrate.engine.verifier import Check, Verifier, cause_of, race, steadiest_clock, time_batch, verify
from serrate.errors import IdOutOfRange, LoadError
from serrate.graph.nodes import EFFECT, FLAG, calls, upstream, value
from serrate.graph.outputs import OutputSpec
from serrate.graph.sensitivity import pinned_in
from serrate.graph.traits import Kind, kind_of
from serrate.graph.values import ROW

log = logging.getLogger(__name__)

_MOST_NUMBERS = 1 << 16  # for one user; more are a score for every item, which is one matrix product anyway
_PAIRS, _USERS = 400, 2
_CLEAR_GAIN = 0.8  # a trial's values are in the processor's cache, and a request's are not


def tune_user_tower(tower: Subgraph, recipes: Mapping[str, Recipe], checks: Sequence[Check], tolerance: float) -> None:
    """On the CPU. `checks` are the whole model's. Where no plan can be had, the tower goes on in eager torch."""
    guards = [node for node in tower.targets if FLAG in node.meta or node.meta.get(EFFECT)]
    nodes = [node for node in dict.fromkeys(tower.targets) if node not in guards]
    are_vectors = all(value(node).axis == ROW and value(node).dtype == "float32" for node in nodes)
    if not nodes or not are_vectors or tower.widest > _MOST_NUMBERS:
        return
    if not pinned_in(tower.program.graph).isdisjoint(nodes):  # their last bits may decide a comparison further on
        return
    try:
        outputs = [OutputSpec(node.name, at) for at, node in enumerate(nodes)]
        router = Router([cut_out(tower.program, [], nodes, guards, outputs)], recipes, CPU)
        verifier = partial(Verifier, router, recipes[EAGER], tolerance=tolerance)
        tuner = Tuner(verifier(verifier([checks]).rescored()))
        engine = Engine(tuner.plan(tuner.tune({})))
    except Exception as error:
        log.warning("the users' side of a retrieval runs in eager torch: %s", cause_of(error))
        return

    def run(users: Rows) -> dict[fx.Node, Any]:
        try:
            scores = engine.score(users)
        except FlaggedRows as flagged:
            raise IdOutOfRange(str(flagged)) from None
        return {node: torch.from_numpy(np.require(scores[node.name].values, requirements="W")) for node in nodes}

    tower.planned = run


def held_values_may_pay(towers: Towers) -> bool:
    """Whether the items' side has a layer. A graph that checks its own values is left whole."""
    graph = towers.program.graph
    layers = {node for node in calls(graph) if kind_of(node) is Kind.PRODUCT}
    return not layers.isdisjoint(upstream(graph, towers.of_items)) and not checks_of(towers.program)


def pair_routes(
    towers: Towers, items: Items, recipe: Recipe, plan: Plan, tolerance: float, must_gain: bool
) -> PairRoutes | None:
    """For candidates by key, unless that way is wrong, or no quicker than the `plan`, which must not be serving yet."""
    try:
        routes, (rows, positions) = PairRoutes(towers, partial(route_by, recipe)), _users_with_candidates(towers, items)
        values = towers.item_values(items, positions)
        whole, cut = Engine(plan), _FromHeldValues(routes, [values[at].numpy() for at in routes.places])
        if cause := verify(cut, [Check(rows, whole.score(rows))], tolerance).cause:
            raise LoadError(cause)
        if must_gain and not _is_clearly_quicker(cut, whole, rows):
            return None
    except Exception as error:  # it costs only speed
        log.info("candidates by key run the whole model: %s", cause_of(error))
        return None
    log.info("candidates by key are scored from the items' held values")
    return routes


class _FromHeldValues(Engine):
    """For one batch, whose items have those values."""

    def __init__(self, routes: PairRoutes, of_items: Sequence[Array]) -> None:
        super().__init__(Plan.of(routes.pairs))
        self._with_sides = partial(routes.with_sides, of_items=of_items)

    def prepare(self, rows: Rows) -> Staged:
        return super().prepare(self._with_sides(rows))


def _users_with_candidates(towers: Towers, items: Items) -> tuple[Rows, Array]:
    """A batch of a few made-up users, and the position of each row's item."""
    rng, signature = np.random.default_rng(0), towers.program.signature
    positions = rng.choice(np.flatnonzero(items.alive), signature.shapes.nearest(_PAIRS))
    of_user, parts = Join(items, signature).for_one_row, np.array_split(positions, min(_USERS, len(positions)))
    return join([of_user(sample(signature, rng, 1), own) for own in parts]), positions


def _is_clearly_quicker(engine: Engine, usual: Engine, rows: Rows) -> bool:
    def seconds_on(timed: Engine, rows: Rows) -> float:
        return time_batch(timed, rows, clock).host_to_host

    clock = steadiest_clock(CPU)
    seconds = race({each: partial(seconds_on, each) for each in (usual, engine)}, [rows], clock)
    return seconds[engine] < _CLEAR_GAIN * seconds[usual]
