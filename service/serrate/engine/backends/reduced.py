"""Wide linear layers in a lower precision, by torch, which has kernels for tensor cores, AMX and AVX-512."""

from collections.abc import Callable, Sequence
from functools import partial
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
from serrate.graph.nodes import argument, aten
from serrate.graph.products import rectified_layer

Run: TypeAlias = Callable[..., Sequence[Tensor]]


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
    graph = stage.graph()
    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        node.target = _scaled_linear
    matrices = {argument(node, "weight") for node in stage.nodes if node.target is aten.linear.default}
    weights = [
        (copies.of(weight, _column_scales), copies.of(weight, _unit_columns)) if node in matrices else copies.of(weight)
        for node, weight in stage.weights.items()
    ]
    return partial(module_on(graph, copies.device).forward, *weights)


def _scaled_linear(inputs: Tensor, weight: tuple[Tensor, Tensor], bias: Tensor | None = None) -> Tensor:
    """A linear layer whose product is in float16, whatever the size of its inputs.

    float16 ends at 65,504, and a ReLU or a sigmoid would turn an overflow into a plausible score. So both factors are
    scaled into [-1, 1], each row by itself, and the result is scaled back in float32.
    """
    column_scales, unit_columns = weight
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


_BUILDERS = {Precision.TF32: _in_tf32, Precision.BF16: _in_bfloat16, Precision.FP16: _in_float16}
