"""A Program as plain data that JSON can hold. Its tensors are stored apart, and nothing is pickled."""

from collections.abc import Callable
from dataclasses import fields
from functools import reduce
from typing import Any

import msgspec
import torch
from torch import Tensor, fx

from serrate.core.signature import Signature
from serrate.graph.inputs import InputSpec
from serrate.graph.lookup import LookupGroup
from serrate.graph.nodes import EFFECT, FLAG, INPUT, MODULE, VALUE, WEIGHT
from serrate.graph.operators import FUNCTIONS
from serrate.graph.outputs import OutputSpec
from serrate.graph.program import Program
from serrate.graph.tables.store import Location
from serrate.graph.values import Value

_NAMES = {function: name for name, function in FUNCTIONS.items()}


class SavedNode(msgspec.Struct, omit_defaults=True):
    op: str
    target: str = ""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    value: Value | None = None
    input: InputSpec | None = None
    labels: dict[str, str | bool] = {}


class SavedProgram(msgspec.Struct):
    nodes: list[SavedNode]
    tensors: dict[str, Location]
    branches: dict[str, list[SavedNode]]
    outputs: tuple[OutputSpec, ...]
    shared: frozenset[str]
    example_rows: int


def save_program(program: Program, store: Callable[[str], Location | None]) -> SavedProgram:
    """`store` gets the name of each tensor that the program reads. It gives None for one that is held elsewhere."""
    by_lookups = [name for each in program.lookups for name in (each.table.name, each.position_weights) if name]
    weights = {name: program.weights[name] for name in (*by_lookups, *program.graph_weights)}
    tensors = {name: place for name, each in weights.items() if isinstance(each, Tensor) and (place := store(name))}
    branches = {name: _save_graph(each) for name, each in weights.items() if isinstance(each, fx.Graph)}
    nodes = _save_graph(program.graph)
    return SavedProgram(nodes, tensors, branches, program.outputs, program.shared, program.example_rows)


def open_program(saved: SavedProgram, signature: Signature, view: Callable[[Location], Tensor]) -> Program:
    weights: dict[str, Any] = {name: view(location) for name, location in saved.tensors.items()}
    weights |= {name: _open_graph(nodes) for name, nodes in saved.branches.items()}
    return Program(_open_graph(saved.nodes), signature, weights, saved.outputs, saved.shared, (), saved.example_rows)


def _save_graph(graph: fx.Graph) -> list[SavedNode]:
    numbers = {node: at for at, node in enumerate(graph.nodes)}

    def plain(given: Any) -> Any:
        match given:
            case fx.Node():
                return {"node": numbers[given]}
            case list() | tuple():
                return list(map(plain, given))
            case float():  # JSON has no infinity
                return {"float": repr(given)}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": str(given).removeprefix("torch.")}
            case torch.device():
                return {"device": given.type}
            case LookupGroup():
                return {"lookups": msgspec.to_builtins(given)}
        return given

    saved = []
    for node in graph.nodes:
        known = node.meta.get(VALUE)
        saved.append(
            SavedNode(
                node.op,
                _NAMES.get(node.target, str(node.target)) if node.op == "call_function" else "",
                plain(node.args),
                {name: plain(given) for name, given in node.kwargs.items()},
                known and Value(*(getattr(known, field.name) for field in fields(Value))),
                node.meta.get(INPUT),
                {key: node.meta[key] for key in (WEIGHT, MODULE, FLAG, EFFECT) if node.meta.get(key)},
            )
        )
    return saved


def _open_graph(saved: list[SavedNode]) -> fx.Graph:
    graph, nodes = fx.Graph(), list[fx.Node]()

    def real(given: Any) -> Any:
        match given:
            case {"node": number}:
                return nodes[number]
            case list():
                return list(map(real, given))
            case {"float": text}:
                return float(text)
            case {"torch": name}:
                return getattr(torch, name)
            case {"device": name}:
                return torch.device(name)
            case {"lookups": group}:
                return msgspec.convert(group, LookupGroup)
        return given

    for each in saved:
        target: Any = f"x{len(nodes)}" if each.op == "placeholder" else each.op
        if each.target:
            target = FUNCTIONS.get(each.target) or reduce(getattr, each.target.split("."), torch.ops)
        kwargs = {name: real(given) for name, given in each.kwargs.items()}
        nodes.append(node := graph.create_node(each.op, target, tuple(real(each.args)), kwargs, f"n{len(nodes)}"))
        node.meta.update(each.labels, **{key: own for key, own in ((VALUE, each.value), (INPUT, each.input)) if own})
    return graph
