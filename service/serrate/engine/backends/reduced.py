"""Wide linear layers in a lower precision, by torch, which has kernels for tensor cores, AMX and AVX-512."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap
from typing import TypeAlias

import torch
from torch import Tensor, fx

from serrate.core.settings import Precision
from serrate.engine.backends import Backend, Kernel
from serrate.engine.backends.eager import DeviceCopies, module_on
from serrate.engine.device import CPU
from serrate.engine.precision import is_worth_reducing
from serrate.engine.stage import Stage
from serrate.engine.tf32 import with_tf32
from serrate.graph.nodes import argument, calls, placeholder
from serrate.graph.products import rectified_layer

Run: TypeAlias = Callable[..., Sequence[Tensor]]
Weight: TypeAlias = tuple[Tensor, Callable[[Tensor], Tensor] | None]
"""As `DeviceCopies.of` takes it: a tensor, and what converts it."""


def layers_in(precision: Precision, copies: DeviceCopies) -> Backend | None:
    """None where torch has no such layers for the device."""
    offered = (Precision.BF16,) if copies.device == CPU else _BUILDERS
    return ReducedLayers(precision, copies) if precision in offered else None


class ReducedLayers:
    """Its stages take and give float32, and never wait for the device."""

    name = "eager"

    def __init__(self, precision: Precision, copies: DeviceCopies) -> None:
        self._precision, self._copies = precision, copies

    def refusal(self, node: fx.Node) -> str | None:
        layer = rectified_layer(node) or node
        return None if is_worth_reducing(layer, self._precision) else "it takes only wide linear layers"

    def compile(self, stage: Stage) -> Kernel:
        return Kernel(_BUILDERS[self._precision](stage, self._copies), precision=self._precision)


def with_reduced_layers(stage: Stage, precision: Precision) -> tuple[fx.Graph, list[Weight]]:
    """A stage's graph with its wide layers in bf16 or fp16, and the weights that it takes before its inputs.

    At any other precision the graph is the stage's own.
    """
    graph, weights = stage.graph(), dict[fx.Node, Weight]()
    for source, weight in zip(graph.find_nodes(op="placeholder"), stage.weights.values(), strict=False):
        weights[source] = weight, None
    for node, copy in zip(stage.nodes, calls(graph), strict=True):
        if precision in _LAYERS and is_worth_reducing(node, precision):
            layer, *converters = _LAYERS[precision]
            parts = {placeholder(graph): (stage.weights[argument(node, "weight")], each) for each in converters}
            copy.target, copy.args, copy.kwargs = layer, (argument(copy, "input"), *parts, argument(copy, "bias")), {}
            weights |= parts
    for unread in [node for node in weights if not node.users]:
        graph.erase_node(unread)
    return graph, [weights[node] for node in graph.nodes if node in weights]


def _in_tf32(stage: Stage, copies: DeviceCopies) -> Run:
    forward = module_on(stage.graph(), copies.device).forward
    return with_tf32(True, partial(forward, *map(copies.of, stage.weights.values())))


def _in_bfloat16(stage: Stage, copies: DeviceCopies) -> Run:
    forward = module_on(stage.graph(), copies.device).forward
    weights = [copies.of(weight, Tensor.bfloat16) for weight in stage.weights.values()]

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        return [result.float() for result in forward(*weights, *[each.to(torch.bfloat16) for each in inputs])]

    return run


def _in_float16(stage: Stage, copies: DeviceCopies) -> Run:
    graph, weights = with_reduced_layers(stage, Precision.FP16)
    return partial(module_on(graph, copies.device).forward, *starmap(copies.of, weights))


def _bfloat16_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    products = torch.nn.functional.linear(inputs.to(torch.bfloat16), weight).float()
    return products if bias is None else products + bias


def _scaled_linear(inputs: Tensor, column_scales: Tensor, unit_columns: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer whose product is in float16, whatever the size of its inputs.

    float16 ends at 65,504, and a ReLU or a sigmoid would turn an overflow into a plausible score. So both factors are
    scaled into [-1, 1], each row by itself, and the result is scaled back in float32.
    """
    inputs = inputs * column_scales
    scales = torch.linalg.vector_norm(inputs, torch.inf, -1, keepdim=True).clamp_min(1e-30)
    products = torch.nn.functional.linear((inputs / scales).half(), unit_columns)
    return products * scales if bias is None else torch.addcmul(bias, products, scales)


def _column_scales(weight: Tensor) -> Tensor:
    """(inputs,), for an (outputs, inputs) weight."""
    return weight.abs().amax(0)


def _unit_columns(weight: Tensor) -> Tensor:
    scales = _column_scales(weight)
    return (weight / scales.masked_fill(scales == 0, 1)).half()


_LAYERS: dict[Precision, tuple[Callable[..., Tensor], ...]] = {
    Precision.BF16: (_bfloat16_linear, Tensor.bfloat16),
    Precision.FP16: (_scaled_linear, _column_scales, _unit_columns),
}
"""A layer, and what makes each of its weights from the float32 one."""
_BUILDERS = {Precision.TF32: _in_tf32, Precision.BF16: _in_bfloat16, Precision.FP16: _in_float16}
