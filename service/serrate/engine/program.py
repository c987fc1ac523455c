"""What loading hands to an engine, and how the graph's results become scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, fx

from serrate.engine.feeds import Feed
from serrate.engine.lookup import Pool
from serrate.engine.private import is_operator, writes_in_place
from serrate.rows import Array, Column
from serrate.signature import Signature

Function: TypeAlias = Callable[..., Sequence[Tensor]]

# torch's own functions for these take the same arguments as the operators, and half as long to call.
_SHORTCUTS = (
    "add.Tensor addmm.default bmm.default cat.default div.Tensor flatten.using_ints index_select.default "
    "matmul.default mm.default mul.Tensor narrow.default relu.default relu_.default reshape.default select.int "
    "sigmoid.default squeeze.dim stack.default sub.Tensor tanh.default transpose.int unsqueeze.default"
)
_BINDINGS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.linear.default: torch.nn.functional.linear,
    **{attrgetter(name)(torch.ops.aten): getattr(torch, name.partition(".")[0]) for name in _SHORTCUTS.split()},
}


class NotByRow(ValueError):
    """A result does not have an entry per row."""


@dataclass(frozen=True)
class Tap:
    """Where one output lies among the graph's results."""

    name: str
    values: int
    lengths: int | None = None
    offsets: int | None = None
    columns: tuple[int, int] | None = None
    """A key's start and end in a KeyedTensor."""
    key: tuple[int, int] | None = None
    """A key's position in a KeyedJaggedTensor, and the number of keys."""

    def read(self, results: Sequence[Array], rows: int) -> Column:
        values = results[self.values]
        if self.columns:
            values = values[:, slice(*self.columns)]
        if self.lengths is not None:
            lengths = results[self.lengths].astype(np.int64).ravel()
        elif self.offsets is not None:
            lengths = np.diff(results[self.offsets]).astype(np.int64)
        else:
            if rows == 1 and not values.ndim:
                values = values.reshape(1)
            if values.shape[:1] != (rows,):
                raise NotByRow(f"output {self.name!r} has shape {values.shape} for {rows} rows")
            return Column(values)
        position, keys = self.key or (0, 1)
        if len(lengths) != rows * keys or lengths.sum() > len(values):
            raise NotByRow(f"output {self.name!r} has {len(lengths)} lists in {len(values)} values for {rows} rows")
        start, lengths = lengths[: position * rows].sum(), lengths[position * rows : (position + 1) * rows]
        return Column(values[start : start + lengths.sum()], lengths)


@dataclass(frozen=True)
class Program:
    """A model as lookups followed by a graph, which takes the constants, then the pools' results, then the feeds."""

    graph: fx.Graph
    constants: tuple[Tensor | fx.Graph, ...]
    """Weights, and the branches of conditions."""
    pools: tuple[Pool, ...]
    feeds: tuple[Feed, ...]
    taps: tuple[Tap, ...]
    features: int
    """How many sparse features the model has."""

    @cached_property
    def rectangular(self) -> bool:
        """Whether every input has an entry per row, and the graph has no lists, guards, branches or writes."""
        operators = [node.target for node in self.graph.nodes if node.op == "call_function"]
        plain = all(_only_computes(target) for target in operators)
        return plain and bool(self.pools or self.feeds) and all(feed.part == "dense" for feed in self.feeds)

    def blank_inputs(self, signature: Signature, rows: int, device: torch.device) -> list[Tensor]:
        """Zeros for the pools' results and the feeds of a rectangular program."""
        kinds = [((pool.width,), pool.matrix.dtype) for pool in self.pools]
        dense = [(signature.dense[feed.features[0]].shape, getattr(torch, feed.dtype)) for feed in self.feeds]
        return [torch.zeros(rows, *shape, dtype=dtype, device=device) for shape, dtype in (*kinds, *dense)]

    def constants_on(self, device: torch.device) -> list[Any]:
        return [c.to(device) if isinstance(c, Tensor) else function_on(c, device) for c in self.constants]


def _only_computes(target: Any) -> bool:
    if not is_operator(target):
        return getattr(target, "__module__", None) in ("_operator", "math", "torch")
    on_values = torch.Tag.data_dependent_output in target.tags or target is torch.ops.aten.item.default
    writes = writes_in_place(target) and target is not torch.ops.aten.relu_.default
    return target.namespace == "aten" and not on_values and not writes


def function_on(graph: fx.Graph, device: torch.device) -> Function:
    """`graph` as a Python function that makes its tensors on `device`, wherever it was exported."""
    return module_on(graph, device).forward


def module_on(graph: fx.Graph, device: torch.device) -> fx.GraphModule:
    def moved(value: Any) -> Any:
        return device if isinstance(value, torch.device) else value

    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    for node in copy.nodes:
        node.target = _BINDINGS.get(node.target, node.target)
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
    return fx.GraphModule(torch.nn.Module(), copy)
