"""Gives a graph each list's ids, lengths and offsets directly, where it would cut them out of a KeyedJaggedTensor."""

import operator
from typing import Any

from torch import fx

from serrate.compiler.analysis.analyse import batches_of
from serrate.compiler.analysis.facts import Stream, facts
from serrate.compiler.analysis.layouts import Layouts
from serrate.compiler.analysis.sizes import Size
from serrate.graph.inputs import InputSpec, Part
from serrate.graph.nodes import INPUT, aten, call_before, calls, placeholder
from serrate.graph.program import Draft, Program


def split_lists(program: Program) -> Program:
    """The cutting would wait for the device once for each key. Sizes come straight from an input too."""
    draft, layouts = Draft(program), Layouts(batches_of(program.graph))
    inputs: dict[InputSpec, fx.Node] = {node.meta[INPUT]: node for node in draft.graph.nodes if INPUT in node.meta}

    def given(spec: InputSpec) -> fx.Node:
        if spec not in inputs:
            inputs[spec] = placeholder(draft.graph, **{INPUT: spec})
        return inputs[spec]

    def computed(node: fx.Node, size: Size) -> Any:
        result: Any = size.constant
        counted = [(InputSpec("rows", (), "uint8"), size.rows)] * bool(size.rows)
        for factor in set(size.lists.values()):
            features = tuple(at for at, own in size.lists.items() if own == factor)
            counted.append((InputSpec("values", features, program.signature.sparse[features[0]].dtype), factor))
        for spec, factor in counted:
            term = call_before(node, aten.sym_size.int, given(spec), 0)
            term = term if factor == 1 else call_before(node, operator.mul, term, factor)
            result = call_before(node, operator.add, result, term) if result else term
        return result

    found = [(node, facts(node), _as_input(node, layouts)) for node in calls(draft.graph)]
    for node, known, spec in found:
        if spec:
            node.replace_all_uses_with(given(spec))
        elif known.size and known.size.terms:
            node.replace_all_uses_with(computed(node, known.size))
    return draft.finish()


def _as_input(node: fx.Node, layouts: Layouts) -> InputSpec | None:
    known = facts(node)
    forms: tuple[Part, ...] = ("lengths", "offsets", "starts")
    for form in forms if known.layout else ():
        if features := layouts.lists_in(node, form):
            return InputSpec(form, features, str(known.dtype))
    features = tuple(stream.feature for stream in known.streams if stream)
    if not features or len(known.shape) != 1 or known.narrowed:
        return None
    if known.streams == tuple(Stream(at, "ids") for at in features):
        return InputSpec("values", features, str(known.dtype))
    if known.streams == tuple(Stream(at, "weights") for at in features):
        return InputSpec("weights", features, str(known.dtype))
    return None
