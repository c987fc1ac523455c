"""torch.export, with every batch size and id count left free."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.overrides import TorchFunctionMode

from serrate.exporting import ExportError
from serrate.exporting.causes import tracing_error
from serrate.exporting.constants import KnownConstants
from serrate.exporting.example import Example, Features, Lists
from serrate.exporting.packing import without_packing
from serrate.exporting.picks import MaskedPicks
from serrate.exporting.quantised import repack_tables
from serrate.exporting.size_guards import SizeGuard, size_guards
from serrate.exporting.torch_private import leaves

# torch.export takes a size of 0 or 1 for a constant, so the example is repeated or cut to this many rows.
TRACED_ROWS = 7


class Traced(NamedTuple):
    program: ExportedProgram
    guards: list[SizeGuard]
    doubts: set[str]
    """What to blame if its scores differ from the model's."""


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
    tables: set[str] = set()
    single_picks: set[int] = set()
    while True:
        constants, picks = KnownConstants(model, tables), MaskedPicks(single_picks)
        try:
            dynamic_shapes = shapes.dynamic_shapes(model, call.args, call.kwargs)
            with _quietly(), without_packing() as doubts, constants, picks, _DataAsDetach():
                program = torch.export.export(
                    model,
                    call.args,
                    call.kwargs,
                    dynamic_shapes=dynamic_shapes,
                    strict=False,
                    preserve_module_call_signature=placeholders,
                )
        except Exception as error:
            raise tracing_error(error) from error
        consulted, tied = constants.tables_consulted(), picks.tied_to_rows()
        if not consulted and tied <= single_picks:
            break
        tables |= consulted
        single_picks |= tied
    constants.require_unchanged()
    _require_plain_branches(program)
    _forget_origins(program)
    return Traced(program, size_guards(program, example, inputs, TRACED_ROWS), doubts)


class _DataAsDetach(TorchFunctionMode):
    """Tracing loses track of `x.data`, which older models write for `x.detach()`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and getattr(func, "__self__", None) is Tensor.data:
            func = Tensor.detach if func.__name__ == "__get__" else func
        return func(*args, **kwargs or {})


@contextmanager
def _quietly() -> Iterator[None]:
    """Where tracing fails, torch prints the graph so far and logs tracebacks. The `ExportError` says enough."""
    printed, level = io.StringIO(), logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with redirect_stderr(printed):
            yield
    finally:
        logging.disable(level)
    sys.stderr.write(printed.getvalue())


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


def _require_plain_branches(program: ExportedProgram) -> None:
    for name, branch in program.graph_module.named_children():
        for node in branch.graph.find_nodes(op="get_attr") if isinstance(branch, torch.fx.GraphModule) else ():
            if isinstance(getattr(branch, node.target, None), Tensor):
                raise ExportError(
                    f"`torch.tensor` is called inside a branch of `torch.cond` or a loop's body ({name}), and torch "
                    "can't save that: make the tensor outside, or keep it as a buffer"
                )


def _forget_origins(program: ExportedProgram) -> None:
    program.example_inputs = None
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)
                node.meta.pop("from_node", None)
