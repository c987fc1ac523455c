"""torch.export, with every batch size and id count left free."""

import sys
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from serrate.exporting.causes import tracing_error
from serrate.exporting.example import Example, Features, Lists
from serrate.exporting.quantised import repack_tables
from serrate.exporting.size_guards import SizeGuard, size_guards
from serrate.exporting.torch_private import leaves

# torch.export takes a size of 0 or 1 for a constant, so the example is repeated or cut to this many rows.
TRACED_ROWS = 7


class Traced(NamedTuple):
    program: ExportedProgram
    guards: list[SizeGuard]


def trace(model: nn.Module, example: Example) -> Traced:
    """The graph of `model`, with nothing in it of the author's source files or data. Spoils `model` for other use."""
    placeholders: tuple[str, ...] = ()
    if "torchrec" in sys.modules:
        from serrate.exporting.fused import unfuse
        from serrate.exporting.ir import encapsulate

        unfuse(model)
        placeholders = encapsulate(model, example)
    repack_tables(model)
    call = example.call(_traced_features(example))
    inputs, shapes = leaves(call.arguments, lambda _: False), ShapesCollection()
    for leaf in inputs.values():
        if isinstance(leaf, Tensor):
            shapes[leaf] = {0: Dim.DYNAMIC}
    try:
        program = torch.export.export(
            model,
            call.args,
            call.kwargs,
            dynamic_shapes=shapes.dynamic_shapes(model, call.args, call.kwargs),
            strict=False,
            preserve_module_call_signature=placeholders,
        )
    except Exception as error:
        raise tracing_error(error) from error
    _forget_origins(program)
    return Traced(program, size_guards(program, example, inputs, TRACED_ROWS))


def _traced_features(example: Example) -> Features:
    features = example.features.take(torch.arange(TRACED_ROWS) % example.rows)
    for path, (values, weights, lengths) in features.sparse.items():
        if len(values) < 2:
            features.sparse[path] = Lists(
                values.new_zeros(TRACED_ROWS, *values.shape[1:]),
                None if weights is None else weights.new_ones(TRACED_ROWS),
                torch.ones_like(lengths),
            )
    return features


def _forget_origins(program: ExportedProgram) -> None:
    program.example_inputs = None
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)
                node.meta.pop("from_node", None)
