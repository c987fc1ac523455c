"""Builds the routes that a tuner chooses among."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import torch

from serrate.engine.backends import Backend, Unsupported
from serrate.engine.cuda_graphs import can_capture, is_capturable
from serrate.engine.device import CPU
from serrate.engine.launching import DeviceContext, DeviceRoute
from serrate.engine.partition import partition
from serrate.engine.route import Method, Route, Step
from serrate.engine.stage import Stage
from serrate.graph.lookup import lookup
from serrate.graph.nodes import calls, value
from serrate.graph.program import Program
from serrate.graph.sensitivity import pinned_in, rounds

_PINNED = "torch itself computes what reaches a comparison, a cast to an integer, a floor or an index"


class Recipe(NamedTuple):
    backends: Sequence[Backend]
    """In order of preference. The last takes any node."""
    buckets: tuple[int, ...] = ()
    """The batch sizes that run as CUDA graphs."""
    main: Backend | None = None
    """The one whose refusals are worth reporting."""


def stages_of(program: Program, recipe: Recipe) -> list[tuple[Stage, Backend]]:
    return partition(program, recipe.backends, can_capture if recipe.buckets else lambda _: None)


def route_by(recipe: Recipe, program: Program) -> Route:
    """On the CPU."""
    return Router([program], {"": recipe}, CPU).route(0, "")


class Router:
    """Routes hold buffers, so only one thread at a time may run those of one router."""

    def __init__(self, programs: Sequence[Program], recipes: Mapping[str, Recipe], device: torch.device) -> None:
        self.programs, self.recipes, self.device = programs, recipes, device
        self.refusals: dict[str, str] = {}
        """For each recipe, the first reason why its main back end left some of the layers to others."""
        self.context = None if device == CPU else DeviceContext(device)
        self._routes: dict[tuple[int, str], Route] = {}

    def route(self, number: int, name: str) -> Route:
        """For one of the programs, by one of the recipes."""
        if (number, name) not in self._routes:
            program, recipe = self.programs[number], self.recipes[name]
            if not number and recipe.main:
                layers = [node for node in calls(program.graph) if node.target is not lookup and value(node).dtype]
                pinned = (_PINNED for node in pinned_in(program.graph) if rounds(node))
                if reason := next(filter(None, chain(map(recipe.main.refusal, layers), pinned)), None):
                    self.refusals[name] = reason
            steps = [self._step(stage, backend, name) for stage, backend in stages_of(program, recipe)]
            self._routes[number, name] = (
                DeviceRoute(program, steps, self.context, recipe.buckets)
                if self.context
                else Route(program, steps, CPU)
            )
        return self._routes[number, name]

    def _step(self, stage: Stage, backend: Backend, name: str) -> Step:
        recipe = self.recipes[name]
        try:
            kernel = backend.compile(stage)
        except Unsupported as reason:
            self.refusals[name], backend = str(reason), recipe.backends[-1]
            kernel = backend.compile(stage)
        method = Method(backend.name, kernel.precision, is_lookup=bool(kernel.read))
        if recipe.buckets and (kernel.capturable or kernel.on_host or not kernel.read) and is_capturable(stage):
            method = method._replace(in_cuda_graph=not kernel.on_host)
            return Step(stage, method, replace(kernel, capturable=True, holds_gil=False))
        return Step(stage, method, replace(kernel, capturable=False))
