"""A route: a kernel for each stage of a Program, and the way that values pass between them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from serrate.core.rows import Array, Rows
from serrate.core.settings import Precision
from serrate.engine.backends import Kernel
from serrate.engine.backends.placed import sending
from serrate.engine.device import CPU, upload
from serrate.engine.precision import TOLERANCES
from serrate.engine.stage import Stage, is_fixed
from serrate.graph.inputs import InputSpec, lay_out
from serrate.graph.interpreter import as_array
from serrate.graph.nodes import INPUT, WEIGHT, value
from serrate.graph.program import Program


class Method(NamedTuple):
    """How a stage runs."""

    backend: str
    precision: Precision = Precision.FP32
    is_lookup: bool = False
    in_cuda_graph: bool = False

    def __str__(self) -> str:
        precision = "" if self.precision is Precision.FP32 else f" {self.precision}"
        return self.backend + precision + " lookup" * self.is_lookup + " in a CUDA graph" * self.in_cuda_graph


class Step(NamedTuple):
    stage: Stage
    method: Method
    kernel: Kernel


class Instruction(NamedTuple):
    """What a route does next, to its numbered values."""

    run: Callable[..., Sequence[Any]]
    reader: int | None
    """It takes what this reader gave, or else the values at `sources`."""
    sources: list[int]
    results: slice
    capturable: bool


class Route:
    """The inputs and the lookups come first. They read the rows, and the other stages read only what came before."""

    def __init__(self, program: Program, steps: Sequence[Step], device: torch.device) -> None:
        self.program, self.steps = program, steps
        self.flags = program.results.flags
        self.tolerance = max((TOLERANCES.get(step.kernel.precision, 0.0) for step in steps), default=0.0)
        """How far it may move scores, beyond rounding."""
        self.numpy = all(step.kernel.numpy for step in steps)
        self.failure: str | None = None
        """Why it has given up its CUDA graphs."""
        self.calls: list[Instruction] = []
        self._reads: list[tuple[Callable[[Rows], list[Any]], bool]] = []
        self._places: dict[fx.Node, int] = {}
        self._arrays: set[fx.Node] = set()  # the values that are NumPy's
        results, on_cpu = [*program.results.tensors, *program.results.flags], device == CPU
        for node in program.graph.nodes:
            if INPUT in node.meta:
                self._add_first([node], partial(_input, node.meta[INPUT]), _as_given, on_cpu, is_fixed(node))
            elif WEIGHT in node.meta and node in results:
                weight = upload(program.weights[node.meta[WEIGHT]], device)
                self._add_first([node], lambda _: [], partial(_as_given, weight), False, True)
        for stage, _, own in steps:
            kernel = sending(stage, own) if own.on_host and not on_cpu else own
            if kernel.read:
                run = _with_tensors(kernel.run) if on_cpu and not kernel.numpy else kernel.run
                self._add_first(stage.nodes, kernel.read, run, kernel.numpy, kernel.capturable)
        for stage, _, kernel in (step for step in steps if not step.kernel.read):
            run, sources = kernel.run, [self._places[node] for node in stage.inputs]
            if any((node in self._arrays) != kernel.numpy for node in stage.inputs):
                run = _with_arrays(run) if kernel.numpy else _with_tensors(run)
            self.calls.append(
                Instruction(run, None, sources, self._place(stage.outputs, kernel.numpy), kernel.capturable)
            )
        self.value_count, self.result_places = len(self._places), [self._places[node] for node in results]
        self._results = [(self._places[node], node in self._arrays) for node in results]

    @property
    def methods(self) -> tuple[Method, ...]:
        return tuple(step.method for step in self.steps)

    def read(self, rows: Rows) -> list[list[Any]]:
        """The host's share: what each reader takes from the rows."""
        firsts = rows.first_rows() if self.program.shared else rows
        return [read(firsts if per_request else rows) for read, per_request in self._reads]

    def run(self, read: list[list[Any]]) -> list[Array]:
        """On the CPU: the graph's results, and then its flags."""
        values: list[Any] = []
        for run, reader, sources, _, _ in self.calls:
            values += run(*[values[at] for at in sources]) if reader is None else run(*read[reader])
        return [values[at] if is_array else as_array(values[at]) for at, is_array in self._results]

    def _add_first(
        self, nodes: Sequence[fx.Node], read: Callable[[Rows], list[Any]], run: Any, arrays: bool, capturable: bool
    ) -> None:
        self.calls.append(Instruction(run, len(self._reads), [], self._place(nodes, arrays), capturable))
        self._reads.append((read, value(nodes[0]).per_request))

    def _place(self, nodes: Sequence[fx.Node], arrays: bool) -> slice:
        first = len(self._places)
        self._places |= {node: at for at, node in enumerate(nodes, first)}
        self._arrays |= set(nodes if arrays else ())
        return slice(first, len(self._places))


def _input(spec: InputSpec, rows: Rows) -> list[Array]:
    return [lay_out(spec, rows)]


def _as_given(*values: Any) -> Sequence[Any]:
    return values


def _with_tensors(run: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    return lambda *given: run(*[torch.from_numpy(each) if type(each) is np.ndarray else each for each in given])


def _with_arrays(run: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    return lambda *given: run(*[each.numpy() if isinstance(each, Tensor) else each for each in given])
