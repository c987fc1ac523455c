"""Some of a Program's values, computed from others by eager torch."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, fx

from serrate.core.rows import Rows
from serrate.engine.backends import Backend
from serrate.engine.backends.eager import DeviceCopies, EagerBackend
from serrate.engine.device import CPU, upload
from serrate.engine.stage import Stage
from serrate.errors import IdOutOfRange
from serrate.graph.inputs import InputSpec, lay_out
from serrate.graph.lookup import lookup
from serrate.graph.nodes import EFFECT, FLAG, INPUT, VALUE, WEIGHT, aten, calls, placeholder, upstream, value
from serrate.graph.outputs import OutputSpec
from serrate.graph.program import Draft, Program, Results, set_results


def sources_of(targets: Collection[fx.Node], is_given: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """`targets`, and all that they are computed from, as far back as the given nodes and the row count."""
    reached, waiting = set(targets), list(targets)
    while waiting:
        if not is_given(node := waiting.pop()) and not _entries_in_a_row(node):
            waiting += (fresh := set(node.all_input_nodes) - reached)
            reached |= fresh
    return reached


def checks_of(program: Program) -> list[fx.Node]:
    """What must run although no output reads it: the guards' flags, and the model's own assertions."""
    return [*program.results.flags, *(node for node in calls(program.graph) if node.meta.get(EFFECT))]


def cut_out(
    program: Program,
    given: Sequence[fx.Node],
    results: Sequence[fx.Node],
    checks: Sequence[fx.Node],
    outputs: Sequence[OutputSpec],
) -> Program:
    """A Program that computes only `results` and `checks`, and reads the `given` nodes as further dense features."""
    draft = Draft(program)
    copies = dict(zip(program.graph.nodes, draft.graph.nodes, strict=True))
    flags = tuple(copies[node] for node in checks if FLAG in node.meta)
    set_results(draft.graph, Results(tuple(copies[node] for node in results), flags))
    for at, node in enumerate(given, len(program.signature.dense)):
        meta = {INPUT: InputSpec("dense", (at,), str(value(node).dtype)), VALUE: value(node)}
        copies[node].replace_all_uses_with(placeholder(draft.graph, **meta))
    needed = upstream(draft.graph, [draft.graph.output_node(), *(copies[node] for node in checks)])
    for node in reversed(calls(draft.graph)):
        if node not in needed:
            draft.graph.erase_node(node)
    return draft.finish(outputs=tuple(outputs))


def constant_of(program: Program, node: fx.Node) -> Tensor:
    """A value that no request changes, on the host."""
    if WEIGHT in node.meta:
        return cast(Tensor, program.weights[node.meta[WEIGHT]])
    part = Subgraph(program, [node], (), EagerBackend(DeviceCopies(CPU)), CPU)
    return cast(Tensor, part(0, cast(Any, None), {})[node])


class Subgraph:
    def __init__(
        self,
        program: Program,
        targets: Sequence[fx.Node],
        given: Collection[fx.Node],
        backend: Backend,
        device: torch.device,
    ) -> None:
        self.targets, self._device, needed = targets, device, sources_of(targets, given.__contains__)
        self.program = program
        self.planned: Callable[[Rows], dict[fx.Node, Any]] | None = None
        """A quicker way to the same values, where none is given."""
        self.given = [node for node in given if node in needed]
        nodes = [node for node in program.graph.nodes if node in needed and node not in given]
        self._sizes = {node: entries for node in nodes if (entries := _entries_in_a_row(node))}
        self._inputs = [node for node in nodes if INPUT in node.meta]
        self.nodes = [node for node in nodes if node.op == "call_function" and node not in self._sizes]
        lookups = tuple(node for node in self.nodes if node.target is lookup)
        others = tuple(node for node in self.nodes if node.target is not lookup)
        stages = Stage(program, lookups, lookups), Stage(program, others, tuple(n for n in others if n in targets))
        self._steps = [(stage, backend.compile(stage)) for stage in stages if stage.nodes]
        self._reads_rows = bool(lookups or self._inputs)

    @property
    def widest(self) -> int:
        """The most numbers that it computes for a row in one tensor."""
        sizes = (math.prod(value(node).shape[1:]) for node in self.nodes if value(node).axis.batched)
        return max(sizes, default=1)

    def __call__(self, count: int, rows: Callable[[], Rows], given: Mapping[fx.Node, Any]) -> dict[fx.Node, Any]:
        """`rows` gives `count` rows, if they are needed. Raises `IdOutOfRange` where a target is a set flag."""
        if self.planned:
            return self.planned(rows())
        values = {**given, **{node: count * entries for node, entries in self._sizes.items()}}
        read: Any = rows() if self._reads_rows else None
        with torch.inference_mode():
            values |= {node: self._on_device(lay_out(node.meta[INPUT], read)) for node in self._inputs}
            for stage, kernel in self._steps:
                if not kernel.read:
                    results = kernel.run(*[values[node] for node in stage.inputs])
                elif kernel.on_host:
                    results = [upload(each, self._device) for each in kernel.run(*map(_tensor, kernel.read(read)))]
                else:
                    results = kernel.run(*map(self._on_device, kernel.read(read)))
                values |= zip(stage.outputs, results, strict=True)
        for node in self.targets:
            if FLAG in node.meta and values[node].any():
                raise IdOutOfRange(node.meta[FLAG])
        return {node: values[node] for node in self.targets}

    def _on_device(self, array: Any) -> Any:
        return None if array is None else upload(_tensor(array), self._device)


def _tensor(array: Any) -> Any:
    return None if array is None else torch.from_numpy(np.require(array, requirements="W"))


def _entries_in_a_row(node: fx.Node) -> int:
    """For a size that is a multiple of the row count, that multiple. For any other node, 0."""
    if node.target is not aten.sym_size.int:
        return 0
    known, dim = value(node.all_input_nodes[0]), node.args[1]
    by_row = (
        known.axis.kind == "row" and not known.axis.mask and dim in (known.axis.dim, known.axis.dim - len(known.shape))
    )
    return known.axis.outer * known.axis.inner if by_row else 0
