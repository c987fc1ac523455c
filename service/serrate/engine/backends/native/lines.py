"""Layers that treat each line of a tensor by itself, for values that have no fixed share for each row.

Those are jagged values, and all that follows an operator that mixes rows. Each line then stands in for a row.
"""

from collections.abc import Callable
from typing import Any

from torch import fx

from serrate.core.rows import Array
from serrate.engine.backends import Kernel
from serrate.engine.backends.native.layers import Lowering
from serrate.engine.backends.native.operators import ELEMENTWISE, has_rule
from serrate.engine.stage import Stage, is_fixed
from serrate.graph.nodes import WEIGHT, aten, value

_PRODUCTS = (aten.linear.default, aten.mm.default, aten.matmul.default)


class NativeLines:
    name = "native"

    def __init__(self) -> None:
        self._roots: dict[fx.Node, fx.Node] = {}
        """For each node that it takes, the tensor whose lines it follows. So nothing is broadcast but weights."""

    def refusal(self, node: fx.Node) -> str | None:
        """It must be asked in the graph's order."""
        varying = [each for each in node.all_input_nodes if WEIGHT not in each.meta]
        roots = {self._roots.get(each, each) for each in varying}
        floats = all(value(each).dtype == "float32" for each in (node, *node.all_input_nodes))
        if (
            not floats
            or len(roots) != 1
            or is_fixed(node)
            or not has_rule(node)
            or not self._keeps_lines(node, varying)
        ):
            return "it takes only layers over the last dimension of one tensor"
        self._roots[node] = roots.pop()
        return None

    def compile(self, stage: Stage) -> Kernel:
        chains: dict[fx.Node, list[fx.Node]] = {}
        for node in stage.nodes:
            chains.setdefault(self._roots[node], []).append(node)
        parts = [
            Stage(stage.program, tuple(nodes), tuple(node for node in nodes if node in stage.outputs))
            for nodes in chains.values()
        ]
        runs = [(part, _compiled(part)) for part in parts if part.outputs]

        def run(*given: Array) -> list[Array]:
            values = dict(zip(stage.inputs, given, strict=True))
            for part, own in runs:
                values |= zip(part.outputs, own(*map(values.__getitem__, part.inputs)), strict=True)
            return [values[node] for node in stage.outputs]

        return Kernel(run, numpy=True)

    def _keeps_lines(self, node: fx.Node, varying: list[fx.Node]) -> bool:
        """A chain begins with a layer whose weights say how long a line is."""
        ranks = [len(value(each).shape) for each in node.all_input_nodes if WEIGHT in each.meta]
        if any(len(value(each).shape) < 2 or not value(each).shape[-1] for each in (node, *varying)):
            return False
        if node.target in ELEMENTWISE:
            return any(each in self._roots for each in varying) and max(ranks, default=0) < 2
        args: Any = node.args
        if varying != [args[0]] or args[0] in args[1:]:
            return False
        if node.target is aten.layer_norm.default:
            return len(args[1]) == 1 and isinstance(args[1][0], int)
        return node.target in _PRODUCTS and ranks in ([2], [2, 1])


def _compiled(chain: Stage) -> Callable[..., list[Array]]:
    lowering, values = Lowering(chain), dict[fx.Node, Any](chain.weights)
    values |= {node: lowering.writer.input((1, value(node).shape[-1]), at) for at, node in enumerate(chain.inputs)}
    for node in chain.nodes:
        values[node] = lowering.compute(node, values.get)
    steps = lowering.writer.finish([values[node] for node in chain.outputs])
    return lambda *given: [lines.reshape(*given[0].shape[:-1], lines.shape[-1]) for lines in steps(*given)]
