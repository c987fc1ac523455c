"""Linear layers in bfloat16, by torch, which has kernels for AMX and AVX-512 where ONNX Runtime has none."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from serrate.config import Precision
from serrate.engine.backends import Kernel
from serrate.engine.backends.eager import module_on
from serrate.engine.precision import is_worth_reducing
from serrate.engine.stage import Stage
from serrate.ir.nodes import aten


class Bfloat16Layers:
    name = "eager"

    def refusal(self, node: fx.Node) -> str | None:
        layer = node.all_input_nodes[0] if node.target is aten.relu.default else node
        return None if is_worth_reducing(layer, Precision.BF16) else "it takes only wide linear layers"

    def compile(self, stage: Stage) -> Kernel:
        forward, weights = module_on(stage.graph()).forward, [each.bfloat16() for each in stage.weights.values()]

        def run(*inputs: Tensor) -> Sequence[Tensor]:
            return [result.float() for result in forward(*weights, *[each.to(torch.bfloat16) for each in inputs])]

        return Kernel(run, precision=Precision.BF16)
