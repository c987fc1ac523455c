"""Runs the part of a graph that depends only on `shared` features once per request, and not once per row.

The graph is written out twice: narrow, on each request's first row, and wide, on all rows. Where a wide node depends on
shared features alone it becomes a gather from its narrow twin, and whatever then has no reader goes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from serrate.engine.device import CPU
from serrate.engine.program import Function, Program, function_on
from serrate.signature import Signature

aten = torch.ops.aten

_COSTLY = (aten.linear, aten.addmm, aten.mm, aten.bmm, aten.matmul, aten.einsum, aten.scaled_dot_product_attention)
_SIZES = (aten.sym_size.int, aten.sym_numel.default)
SHARED_FROM_ROWS = 8  # a request, on average; below it the extra gathers cost more than they save
MOST_SETS = 256  # callers choose what they share, so there must be an end to it
_CHECKED_BATCHES = 3


class Tower:
    """A graph that takes two more inputs: each request's first row (requests,), and each row's request (rows,).

    Its first batches run the plain way too. If the two ever differ, the plain way stays.
    """

    def __init__(self, function: Function, plain: Function) -> None:
        self._function, self._plain = function, plain
        self._checks_due = {False: _CHECKED_BATCHES, True: _CHECKED_BATCHES}  # by whether there is only one request
        self.sound = True

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        if not self.sound:  # this batch was prepared while the one before it found that out
            return self._plain(*inputs[:-2])
        alone = len(inputs[-2]) == 1
        if not self._checks_due[alone]:
            return self._function(*inputs)
        expected = self._plain(*inputs[:-2])
        try:
            for found, wanted in zip(self._function(*inputs), expected, strict=True):
                tolerance = 5e-5 if wanted.dtype.itemsize > 2 else 2e-2
                self.sound &= found.shape == wanted.shape and found.allclose(wanted, tolerance, tolerance, True)
        except (RuntimeError, IndexError):
            self.sound = False
        self._checks_due[alone] -= 1
        return expected


class Towers:
    """For a rectangular program whose rows are independent."""

    def __init__(self, program: Program, signature: Signature, device: torch.device, plain: Function) -> None:
        self._program, self._device, self._plain = program, device, plain
        self._needs = _needs(program, signature)
        self._candidates = _candidates(program, signature, self._needs)
        self._by_shared: dict[frozenset[str], Tower | None] = {}
        self._by_nodes: dict[frozenset[fx.Node], Tower] = {}

    def find(self, shared: frozenset[str]) -> Tower | None:
        if shared not in self._by_shared and len(self._by_shared) < MOST_SETS:
            nodes = frozenset(node for node in self._candidates if self._needs[node] <= shared)
            if nodes and nodes not in self._by_nodes:
                self._by_nodes[nodes] = Tower(function_on(_twice(self._program, nodes), self._device), self._plain)
            self._by_shared[shared] = self._by_nodes.get(nodes)
        tower = self._by_shared.get(shared)
        return tower if tower and tower.sound else None


def _needs(program: Program, signature: Signature) -> dict[fx.Node, frozenset[str]]:
    """The features whose values each node depends on. Pooled results are followed column by column."""
    inputs = program.graph.find_nodes(op="placeholder")
    constants = dict(zip(inputs, program.constants, strict=False))
    columns: dict[fx.Node, np.ndarray] = {}  # (columns,) positions in `Signature.sparse`
    for node, pool in zip(inputs[len(constants) :], program.pools, strict=False):
        columns[node] = np.repeat([slot.feature for slot in pool.slots], pool.matrix.width)
    feeds = dict(zip(inputs[len(constants) + len(columns) :], program.feeds, strict=True))
    needs: dict[fx.Node, frozenset[str]] = {}
    for node in program.graph.nodes:
        args: Any = node.args
        if node.target is aten.cat.default and args[1:] == (1,) and all(part in columns for part in args[0]):
            columns[node] = np.concatenate([columns[part] for part in args[0]])
        elif node.all_input_nodes and node.all_input_nodes[0] is args[0] and args[0] in columns:
            if node.target is aten.to.dtype:
                columns[node] = columns[args[0]]
            elif node.target is aten.narrow.default and args[1] == 1 and len(node.all_input_nodes) == 1:
                columns[node] = columns[args[0]][args[2] :][: args[3]]
            elif node.target is aten.index_select.default and args[1] == 1 and args[2] in constants:
                columns[node] = columns[args[0]][np.asarray(constants[args[2]])]
        if node in columns:
            needs[node] = frozenset(signature.sparse[at].name for at in np.unique(columns[node]))
        elif node in feeds:
            needs[node] = frozenset([signature.dense[feeds[node].features[0]].name])
        else:
            sources = () if node.target in _SIZES else node.all_input_nodes
            needs[node] = frozenset().union(*map(needs.__getitem__, sources))
    return needs


def _candidates(program: Program, signature: Signature, needs: dict[fx.Node, frozenset[str]]) -> list[fx.Node]:
    """Nodes that took real work, that not every feature goes into, and that hold an entry per row."""
    costly: set[fx.Node] = set()
    for node in program.graph.nodes:
        if getattr(node.target, "overloadpacket", None) in _COSTLY or not costly.isdisjoint(node.all_input_nodes):
            costly.add(node)
    everything = frozenset().union(*needs.values())
    nodes = [node for node in program.graph.nodes if node in costly and frozenset() < needs[node] < everything]
    if not nodes or signature.shapes.min_rows > 1:
        return []
    few, more = (_shapes(program, signature, rows) for rows in (1, min(3, signature.shapes.max_rows or 3)))
    return [node for node in nodes if few[node][:1] == (1,) and more[node] == (3, *few[node][1:])]


def _shapes(program: Program, signature: Signature, rows: int) -> dict[fx.Node, tuple[int, ...]]:
    run = fx.Interpreter(torch.nn.Module(), garbage_collect_values=False, graph=program.graph)
    with torch.inference_mode():
        run.run(*program.constants, *program.blank_inputs(signature, rows, CPU))
    return {node: tuple(getattr(value, "shape", ())) for node, value in run.env.items()}


def _twice(program: Program, once: frozenset[fx.Node]) -> fx.Graph:
    graph, inputs = fx.Graph(), program.graph.find_nodes(op="placeholder")
    wide = {node: graph.node_copy(node) for node in inputs}
    firsts, owners = graph.placeholder("firsts"), graph.placeholder("owners")
    narrow = dict(wide)
    for node in inputs[len(program.constants) :]:
        narrow[node] = graph.call_function(aten.index_select.default, (wide[node], 0, firsts))
    for node in program.graph.nodes:
        if node.op == "call_function":
            narrow[node] = graph.node_copy(node, narrow.__getitem__)
        if node in once:
            wide[node] = graph.call_function(aten.index_select.default, (narrow[node], 0, owners))
        elif node.op != "placeholder":
            wide[node] = graph.node_copy(node, wide.__getitem__)
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users:
            graph.erase_node(node)
    return graph
