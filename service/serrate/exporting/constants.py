"""Answers Python's questions about tensors that no request can change, such as `if self.is_id[n]`.

torch.export traces with tensors that have no values, weights included. Here the part of the graph that led to such a
tensor is run on the real weights. torch's own layers ask too: an encoder looks at whether its mask is causal.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from serrate.exporting import ExportError
from serrate.exporting.torch_private import memory_of, node_of, outside_tracing, traced_attributes, written_by
from serrate.graph.nodes import aten, nodes_in, packet
from serrate.graph.private import is_operator

_QUESTIONS = frozenset(
    [
        *(Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.__contains__),
        *(Tensor.item, Tensor.tolist, Tensor.is_nonzero, Tensor.equal, Tensor.allclose),
        *(torch.is_nonzero, torch.equal, torch.allclose),
    ]
)
_REAL = (Tensor, nn.Parameter)  # and not a stand-in
_LOOKUPS = (aten.embedding, aten.embedding_bag, aten.index, aten.index_select)
_FILLS = (aten.new_zeros, aten.new_ones, aten.new_full)  # these take only a dtype from their first argument


class _Varies(Exception):
    """The tensor may differ from one call to the next."""


class KnownConstants(TorchFunctionMode):
    """Trace `model` within it. An embedding table is no constant, since an update may change its rows."""

    def __init__(self, model: nn.Module, other_tables: Collection[str] = ()) -> None:
        super().__init__()
        tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)}
        self._model = model
        self._weights = {name: tensor for name, tensor in _weights_of(model) if id(tensor) not in tables}
        self._weights = {name: tensor for name, tensor in self._weights.items() if name not in other_tables}
        self._consulted: dict[fx.Node, str] = {}  # the weights that some answer rests on

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and func in _QUESTIONS:
            try:
                known = [self._value_of(each) if isinstance(each, Tensor) else each for each in args]
            except _Varies:
                pass
            else:
                with outside_tracing():
                    return func(*known, **kwargs or {})
        return func(*args, **kwargs or {})

    def require_unchanged(self) -> None:
        """After tracing: an answer holds for the next call only if this one left its weights as they were."""
        for weight, name in self._consulted.items():
            if _is_written(weight):
                raise ExportError(f"Python code depends on the values of {name!r}, which forward also writes to")

    def tables_consulted(self) -> set[str]:
        """After tracing: plain weights that an answer rests on, and that turned out to be read as tables too."""
        read = (node for node in self._consulted if any(packet(user) in _LOOKUPS for user in node.users))
        names = {self._consulted[node] for node in read} & self._weights.keys()
        return {name for name in names if self._weights[name].dim() == 2 and self._weights[name].is_floating_point()}

    def _value_of(self, tensor: Tensor) -> Tensor:
        if (last := node_of(tensor)) is None:
            if type(tensor) not in _REAL:
                raise _Varies
            return tensor  # a plain attribute, which tracing has not met yet
        names = {node_of(stand_in): name for name, stand_in in _weights_of(self._model) if name in self._weights}
        needed, values = _needed_for(last), traced_attributes(last.graph)
        sources = [node for node in needed if node.op != "call_function"]
        values |= {node: self._weights[names[node]] for node in sources if node in names}
        if any(type(values.get(node)) not in _REAL or _is_written(node) for node in sources):
            raise _Varies
        with outside_tracing():
            for node in last.graph.nodes:
                if node in needed and node.op == "call_function":
                    values[node] = _run(node, values.__getitem__)
        self._consulted |= {node: names.get(node, str(node.target)) for node in sources}
        found: Tensor = values[last]
        return found


def _weights_of(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """While it is traced, these are their stand-ins."""
    return chain(model.named_parameters(), model.named_buffers())


def _needed_for(last: fx.Node) -> set[fx.Node]:
    """The nodes that it is computed from, and every write to one of them through any view."""
    writes = _writes_in(last.graph)
    needed, waiting = set(), [last]
    while waiting:
        if (node := waiting.pop()) not in needed:
            needed.add(node)
            waiting += nodes_in((node.args[packet(node) in _FILLS :], node.kwargs)) + writes.get(memory_of(node), [])
    return needed


def _writes_in(graph: fx.Graph) -> dict[int | None, list[fx.Node]]:
    """By the memory that they write to."""
    writes: dict[int | None, list[fx.Node]] = {}
    for node in graph.nodes:
        for written in written_by(node):
            writes.setdefault(memory_of(written), []).append(node)
    return writes


def _is_written(weight: fx.Node) -> bool:
    return memory_of(weight) in _writes_in(weight.graph)


def _run(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    target: Any = node.target
    if is_operator(target) and torch.Tag.nondeterministic_seeded in target.tags:
        raise _Varies
    args: Any = node.args
    if packet(node) in _FILLS:
        args = (torch.empty(0, dtype=args[0].meta["val"].dtype), *args[1:])
    return target(*fx.map_arg(args, value_of), **fx.map_arg(node.kwargs, value_of))
