"""A Program's graph, for a person to read."""

from typing import Any

from torch import fx

from serrate.core.signature import Signature
from serrate.graph.lookup import Lookup, LookupGroup
from serrate.graph.nodes import INPUT, MODULE, VALUE, WEIGHT, operator_of, value
from serrate.graph.program import Program

_MOST_SHOWN = 6


def graph_lines(program: Program) -> list[str]:
    """A line for each node: what it computes, then its dtype, shape, axis and module."""
    names = {node: node.meta.get(WEIGHT) or f"%{at}" for at, node in enumerate(program.graph.nodes)}

    def shown(given: Any) -> str:
        if isinstance(given, LookupGroup):
            return _some([_lookup(each, program.signature) for each in given.lookups])
        if isinstance(given, list | tuple):
            return f"[{_some(list(map(shown, given)))}]"
        return str(names[given] if isinstance(given, fx.Node) else given)

    lines = [f"# where every request shares {', '.join(sorted(program.shared))}"] if program.shared else []
    for node in program.graph.nodes:
        if spec := node.meta.get(INPUT):
            group = program.signature.dense if spec.part in ("dense", "columns") else program.signature.sparse
            call = f"{spec.part}({_some([group[at].name for at in spec.features])})"
        else:
            call = f"{operator_of(node)}({', '.join(map(shown, node.args))})"
        if node.op == "output":
            tensors, flags = program.results
            lines.append(f"return {shown(tensors)}, with the flags {shown(flags)}")
        elif WEIGHT not in node.meta and VALUE in node.meta:
            lines.append(f"{names[node]} = {call}  # {'; '.join(filter(None, _remarks(node)))}")
    return lines


def _remarks(node: fx.Node) -> list[str]:
    known = value(node)
    sizes = ["*" if known.axis.batched and dim == known.axis.dim else str(n) for dim, n in enumerate(known.shape)]
    form = f"{known.dtype}[{', '.join(sizes)}]" if known.dtype and known.axis.kind != "mixed" else known.dtype or ""
    return [form, str(known.axis), "once a request" if known.per_request else "", node.meta.get(MODULE, "")]


def _lookup(spec: Lookup, signature: Signature) -> str:
    features = dict.fromkeys(source.name(signature) for source in spec.sources)
    return f"{spec.table.name}[{_some(list(features))}]" + ("" if spec.pooling == "none" else f".{spec.pooling}")


def _some(items: list[str]) -> str:
    more = [f"and {len(items) - _MOST_SHOWN} more"] if len(items) > _MOST_SHOWN else []
    return ", ".join(items[:_MOST_SHOWN] + more)
