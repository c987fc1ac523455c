"""Runs a Program node by node on the CPU. It is slow, and is what every pass and back end is checked against."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from serrate.core.rows import Array, Rows, Scores
from serrate.graph.inputs import lay_out
from serrate.graph.lookup import group_of, lookup
from serrate.graph.nodes import INPUT, WEIGHT
from serrate.graph.program import Program


def trace(program: Program, rows: Rows) -> Iterator[tuple[fx.Node, Any]]:
    """Each node with its result. Guards clamp, and nobody reads their flags."""
    results: dict[fx.Node, Any] = {}
    last_readers = {source: node for node in program.graph.nodes for source in node.all_input_nodes}
    for node in program.graph.nodes:
        with torch.inference_mode():
            results[node] = evaluate(program, node, rows, results.__getitem__)
        yield node, results[node]
        for source in node.all_input_nodes:
            if last_readers[source] is node:
                del results[source]


def results_for(program: Program, rows: Rows) -> list[Array]:
    tensors = next(result[0] for node, result in trace(program, rows) if node.op == "output")
    return [as_array(tensor) for tensor in tensors]


def interpret(program: Program, rows: Rows) -> Scores:
    return scores_in(program, results_for(program, rows), len(rows))


def scores_in(program: Program, results: Sequence[Array], rows: int) -> Scores:
    return {output.name: output.read(results, rows) for output in program.outputs}


def as_array(tensor: Tensor) -> Array:
    """NumPy has no bfloat16, so that becomes float32."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).cpu().numpy()


def evaluate(program: Program, node: fx.Node, rows: Rows, result_of: Callable[[fx.Node], Any]) -> Any:
    if WEIGHT in node.meta:
        weight = program.weights[node.meta[WEIGHT]]
        return partial(_run_branch, weight) if isinstance(weight, fx.Graph) else weight
    if INPUT in node.meta:
        spec = node.meta[INPUT]
        return torch.from_numpy(lay_out(spec, rows.first_rows() if spec.per_request else rows))
    if node.target is lookup:
        group = group_of(node)
        return lookup(group, rows.first_rows() if group.per_request else rows, program.weights)
    args, kwargs = fx.map_arg((node.args, node.kwargs), result_of)
    target: Any = node.target
    return args[0] if node.op == "output" else target(*args, **kwargs)


def _run_branch(branch: fx.Graph, *operands: Any) -> Any:
    return fx.Interpreter(torch.nn.Module(), graph=branch).run(*operands)
