"""Gives the users' side of a retrieval a plan of its own, which the tuner checks and times as it does a model's."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from serrate.core.rows import FlaggedRows, Rows
from serrate.engine.device import CPU
from serrate.engine.engine import Engine
from serrate.engine.routing import Recipe, Router
from serrate.engine.subgraph import Subgraph
from serrate.engine.tuner import Check, Tuner
from serrate.errors import IdOutOfRange
from serrate.graph.nodes import EFFECT, FLAG, calls, upstream, value
from serrate.graph.outputs import OutputSpec
from serrate.graph.program import Draft, Program, Results, set_results
from serrate.graph.sensitivity import pinned_in
from serrate.graph.values import ROW

log = logging.getLogger(__name__)

_MOST_NUMBERS = 1 << 16  # for one user; more are a score for every item, which is one matrix product anyway


def tune_user_tower(tower: Subgraph, recipes: Mapping[str, Recipe], checks: Sequence[Check], tolerance: float) -> None:
    """On the CPU. `checks` are the whole model's. Where no plan can be had, the tower goes on in eager torch."""
    nodes = [node for node in dict.fromkeys(tower.targets) if FLAG not in node.meta and not node.meta.get(EFFECT)]
    are_vectors = all(value(node).axis == ROW and value(node).dtype == "float32" for node in nodes)
    if len(recipes) < 2 or not nodes or not are_vectors or tower.widest > _MOST_NUMBERS:
        return
    if not pinned_in(tower.program.graph).isdisjoint(nodes):  # their last bits may decide a comparison further on
        return
    try:
        router = Router([_program_of(tower, nodes)], recipes, CPU)
        tuner = Tuner(router, Tuner(router, [checks], tolerance).rescored(), tolerance)
        engine = Engine(tuner.plan(tuner.tune()))
    except Exception as error:
        log.warning("the users' side of a retrieval runs in eager torch: %s: %.200s", type(error).__name__, error)
        return

    def run(users: Rows) -> dict[fx.Node, Any]:
        try:
            scores = engine.score(users)
        except FlaggedRows as flagged:
            raise IdOutOfRange(str(flagged)) from None
        return {node: torch.from_numpy(np.require(scores[node.name].values, requirements="W")) for node in nodes}

    tower.planned = run


def _program_of(tower: Subgraph, nodes: Sequence[fx.Node]) -> Program:
    """Its outputs are those nodes. It keeps the tower's own checks, and none of the items'."""
    draft = Draft(tower.program)
    copies = dict(zip(tower.program.graph.nodes, draft.graph.nodes, strict=True))
    flags = tuple(copies[node] for node in tower.targets if FLAG in node.meta)
    set_results(draft.graph, Results(tuple(copies[node] for node in nodes), flags))
    needed = upstream(draft.graph, [copies[node] for node in tower.targets])
    for node in reversed(calls(draft.graph)):
        if node not in needed:
            draft.graph.erase_node(node)
    return draft.finish(outputs=tuple(OutputSpec(node.name, at) for at, node in enumerate(nodes)))
