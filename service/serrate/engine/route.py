"""A route: a kernel for each stage of a Program, and the way that values pass between them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from serrate.engine.backends import Kernel
from serrate.engine.device import CPU
from serrate.engine.precision import TOLERANCES
from serrate.engine.stage import Stage
from serrate.ir.inputs import InputSpec, lay_out
from serrate.ir.interpreter import as_array
from serrate.ir.nodes import INPUT, WEIGHT, value
from serrate.ir.program import Program
from serrate.rows import Array, Rows


class Step(NamedTuple):
    stage: Stage
    backend: str
    kernel: Kernel


class Route:
    """The inputs and the lookups come first. They read the rows, and the other stages read only what came before."""

    def __init__(self, program: Program, steps: Sequence[Step], device: torch.device) -> None:
        self.program, self.steps = program, steps
        self.flags = program.results.flags
        self.tolerance = max((TOLERANCES.get(step.kernel.precision, 0.0) for step in steps), default=0.0)
        """How far it may move scores, beyond rounding."""
        self.numpy = all(step.kernel.numpy for step in steps)
        self._reads: list[tuple[Callable[[Rows], list[Any]], bool]] = []
        self._firsts: list[Callable[..., Sequence[Any]]] = []
        self._rest: list[tuple[Callable[..., Sequence[Any]], list[int]]] = []
        self._places: dict[fx.Node, int] = {}
        self._arrays: set[fx.Node] = set()  # the values that are NumPy's
        results, on_cpu = [*program.results.tensors, *program.results.flags], device == CPU
        for node in program.graph.nodes:
            if INPUT in node.meta:
                self._add_first([node], partial(_input, node.meta[INPUT]), _as_given, on_cpu)
            elif WEIGHT in node.meta and node in results:
                self._add_first([node], lambda _: [], partial(_as_given, program.weights[node.meta[WEIGHT]]), False)
        for stage, _, kernel in steps:
            if kernel.read and kernel.on_host and not on_cpu:
                dtypes = [getattr(torch, str(value(node).dtype)) for node in stage.nodes]
                self._add_first(stage.nodes, partial(_on_host, kernel), partial(_from_bytes, dtypes), False)
            elif kernel.read:
                run = _with_tensors(kernel.run) if on_cpu and not kernel.numpy else kernel.run
                self._add_first(stage.nodes, kernel.read, run, kernel.numpy)
        for stage, _, kernel in (step for step in steps if not step.kernel.read):
            run = kernel.run
            if any((node in self._arrays) != kernel.numpy for node in stage.inputs):
                run = _with_arrays(run) if kernel.numpy else _with_tensors(run)
            self._rest.append((run, [self._places[node] for node in stage.inputs]))
            for node in stage.outputs:
                self._note(node, kernel.numpy)
        self._results = [(self._places[node], node in self._arrays) for node in results]

    @property
    def backends(self) -> tuple[str, ...]:
        return tuple(step.backend for step in self.steps)

    def read(self, rows: Rows) -> list[list[Any]]:
        """The host's share. On a GPU, the arrays in what it gives must become tensors there before `run`."""
        firsts = rows.first_rows() if self.program.shared else rows
        return [read(firsts if per_request else rows) for read, per_request in self._reads]

    def run(self, read: list[list[Any]]) -> list[Array]:
        """The graph's results, and then its flags. Nothing waits for the device before the last line."""
        values: list[Any] = []
        for run, given in zip(self._firsts, read, strict=True):
            values += run(*given)
        for run, places in self._rest:
            values += run(*[values[at] for at in places])
        return [values[at] if is_array else as_array(values[at]) for at, is_array in self._results]

    def _add_first(self, nodes: Sequence[fx.Node], read: Callable[[Rows], list[Any]], run: Any, arrays: bool) -> None:
        self._reads.append((read, value(nodes[0]).per_request))
        self._firsts.append(run)
        for node in nodes:
            self._note(node, arrays)

    def _note(self, node: fx.Node, is_array: bool) -> None:
        self._places[node] = len(self._places)
        self._arrays |= {node} if is_array else set()


def _input(spec: InputSpec, rows: Rows) -> list[Array]:
    return [lay_out(spec, rows)]


def _as_given(*values: Any) -> Sequence[Any]:
    return values


def _with_tensors(run: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    return lambda *given: run(*[torch.from_numpy(each) if type(each) is np.ndarray else each for each in given])


def _with_arrays(run: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    return lambda *given: run(*[each.numpy() if isinstance(each, Tensor) else each for each in given])


def _on_host(kernel: Kernel, rows: Rows) -> list[Array]:
    """As bytes, since NumPy has no bfloat16."""
    assert kernel.read
    results = (kernel.run if kernel.numpy else _with_tensors(kernel.run))(*kernel.read(rows))
    return [torch.as_tensor(vectors).view(torch.uint8).numpy() for vectors in results]


def _from_bytes(dtypes: list[torch.dtype], *sent: Tensor) -> list[Tensor]:
    return list(map(Tensor.view, sent, dtypes))
