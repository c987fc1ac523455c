"""Decides, from the outputs' axes, whether requests may be joined, padded and split."""

from collections.abc import Iterator

from torch import fx

from serrate.compiler.analysis.analyse import batches_of
from serrate.compiler.analysis.axes import Axes
from serrate.compiler.analysis.facts import facts
from serrate.compiler.analysis.layouts import Layouts
from serrate.compiler.passes.writes import write_to_blame
from serrate.core.report import Mixing
from serrate.graph.nodes import MODULE, operator_of
from serrate.graph.outputs import OutputSpec
from serrate.graph.program import Program
from serrate.graph.traits import trait_of
from serrate.graph.values import ROW


def mixing_in(program: Program) -> Mixing | None:
    """None where every output is proved to be each row's own."""
    order = {node: at for at, node in enumerate(program.graph.nodes)}
    causes = [facts(node).mixed_by or node for output in program.outputs for node in _unproved(program, output)]
    if not causes:
        return None
    first = write_to_blame(program) or min(causes, key=order.__getitem__)
    return Mixing(operator_of(first), first.meta.get(MODULE, ""), known=trait_of(first.target) is not None)


def _unproved(program: Program, output: OutputSpec) -> Iterator[fx.Node]:
    batches, tensors = batches_of(program.graph), program.results.tensors
    values, layouts = tensors[output.values], Layouts(batches)
    if output.lengths is not None:
        spans, form = tensors[output.lengths], "lengths"
    elif output.offsets is not None:
        spans, form = tensors[output.offsets], "offsets"
    else:
        if facts(values).axis != ROW and not Axes(batches).same_in_every_row(values, ROW):
            yield values
        return
    if not (lists := layouts.lists_in(spans, form)):
        yield spans
    elif facts(values).axis != batches.axis_of(lists):
        yield values
