"""The outputs that an export's results imply."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

from torch import fx

from serrate.compiler.reading.trees import Member, members
from serrate.errors import changes_its_state
from serrate.graph.outputs import OutputSpec
from serrate.graph.pt2 import schema


def read_outputs(module: schema.GraphModule, graph: fx.Graph, results: list[Any]) -> list[OutputSpec]:
    """End `graph` with the tensors among `results`, and say where each output lies in them."""
    tensors: list[fx.Node] = []
    leaves: list[int | None] = []
    for spec, result in zip(module.signature.output_specs, results, strict=True):
        kind, detail = schema.unpack(spec)
        if kind == "user_output":
            leaves.append(len(tensors) if "as_tensor" in detail["arg"] else None)
            tensors += [result] if "as_tensor" in detail["arg"] else []
        elif kind != "user_input_mutation":
            raise changes_its_state(detail.get("buffer_name") or detail.get("parameter_name") or kind)
    graph.output((tuple(tensors), ()))
    call = module.call("")
    assert call is not None
    found = members(call.out_spec, leaves, module.treespec_namedtuple_fields)
    outputs = [(member, output) for member in found for output in _specs(member)]
    uses = Counter(output.name for _, output in outputs)
    return [
        replace(output, name=f"{_name(m)}.{output.name}") if m.keys and uses[output.name] > 1 else output
        for m, output in outputs
    ]


def _name(member: Member[int]) -> str:
    path = member.path if member.path and isinstance(member.path[0], str) else ("output", *member.path)
    return "".join(f".{label}" if isinstance(label, str) else f"_{label}" for label in path)[1:]


def _specs(member: Member[int]) -> Iterator[OutputSpec]:
    whole = OutputSpec(_name(member), member.parts["values"], member.parts.get("lengths"), member.parts.get("offsets"))
    if member.kind == "keyed":
        for key, width, end in zip(member.keys, member.widths, accumulate(member.widths), strict=True):
            yield replace(whole, name=key, columns=(end - width, end))
    elif member.kind == "kjt":
        for position, key in enumerate(member.keys):
            yield replace(whole, name=key, key=(position, len(member.keys)))
    else:
        yield whole
