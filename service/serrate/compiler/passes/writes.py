"""Rewrites operators that work in place as ones that don't, so that every value stays what it first was."""

import operator
from typing import Any

import torch
from torch import fx

from serrate.graph.dims import END
from serrate.graph.nodes import DTYPE, RANK, argument, aten, call_before, calls, nodes_in, packet
from serrate.graph.private import parameters, returns_view, writes_in_place
from serrate.graph.program import Draft, Program
from serrate.graph.traits import Kind, kind_of

_MAY_COPY = (aten.reshape, aten.reshape_as, aten.flatten, aten.ravel, aten.contiguous)  # as the strides decide
_ONLY_RESHAPE = (aten.squeeze_, aten.unsqueeze_, aten.transpose_, aten.t_)  # in place, but they write no entry


class Views:
    """Which values may share memory."""

    def __init__(self, graph: fx.Graph) -> None:
        self.bases: dict[fx.Node, fx.Node] = {}
        for node in calls(graph):
            if (base := next(iter(nodes_in(node.args[:1])), None)) and self._shares(node, base):
                self.bases[node] = base

    def root(self, node: fx.Node) -> fx.Node:
        return self.path(node)[-1]

    def path(self, node: fx.Node) -> list[fx.Node]:
        """The node, its base, and so on."""
        path = [node]
        while path[-1] in self.bases:
            path.append(self.bases[path[-1]])
        return path

    def _shares(self, node: fx.Node, base: fx.Node) -> bool:
        if node.target is operator.getitem:
            return base in self.bases
        if packet(node) in (aten.to, aten.type_as):
            return node.meta.get(DTYPE) is base.meta.get(DTYPE) and not argument(node, "copy")
        return returns_view(node.target)


def remove_writes(program: Program) -> Program:
    """All of them, or none."""
    draft = Draft(program)
    for write in [node for node in calls(draft.graph) if writes_in_place(node.target)]:
        if not _remove(draft.graph, write):
            return program
    return draft.finish() if any(writes_in_place(node.target) for node in calls(program.graph)) else program


def _remove(graph: fx.Graph, write: fx.Node) -> bool:
    """Compute the new value, carry it up to the tensor that owns the memory, and take later views from that."""
    pure, views = _out_of_place(write.target), Views(graph)
    if pure is None or write not in views.bases:
        return False
    order = {node: at for at, node in enumerate(graph.nodes)}
    path = views.path(write)[1:]
    written, root = path[0], path[-1]
    if packet(write) in _ONLY_RESHAPE:
        write.target = pure
        written.replace_all_uses_with(write, lambda user: order[user] > order[write])
        return True
    stale = [n for n in graph.nodes if order[n] < order[write] and views.root(n) is root]
    read_later = [n for n in stale if any(order[user] > order[write] for user in n.users)]

    computed = call_before(write, pure, *write.args, **write.kwargs)
    fresh = {written: call_before(write, aten.to.dtype, computed, written.meta.get(DTYPE) or write.meta[DTYPE])}
    fresh[written].meta.update({key: write.meta[key] for key in (DTYPE, RANK) if key in write.meta})

    def current(node: fx.Node) -> fx.Node | None:
        if node not in fresh:
            if packet(node) in _MAY_COPY and node not in path:
                return None
            if node in path:  # the view below it has changed
                view = path[path.index(node) - 1]
                made = (changed := current(view)) and _written_back(write, view, node, changed)
            else:
                base = current(views.bases[node])
                made = base and call_before(write, node.target, base, *node.args[1:], **node.kwargs)  # type: ignore[arg-type]
            if made is None:
                return None
            made.meta.update({key: node.meta[key] for key in (DTYPE, RANK) if key in node.meta})
            fresh[node] = made
        return fresh[node]

    for node in read_later:
        if (made := current(node)) is None:
            return False
        node.replace_all_uses_with(made, lambda user: order.get(user, -1) > order[write])
    write.replace_all_uses_with(fresh[written])
    graph.erase_node(write)
    return True


def _written_back(before: fx.Node, view: fx.Node, base: fx.Node, changed: fx.Node) -> fx.Node | None:
    """`base`, once its `view` has become `changed`."""
    args: Any = view.args
    target = packet(view)
    if target is aten.slice:
        rest = [argument(view, name) for name in ("dim", "start", "end", "step")]
        whole = not rest[1] and rest[2] in (None, END) and rest[3] == 1
        return changed if whole else call_before(before, aten.slice_scatter.default, base, changed, *rest)
    if target is aten.select:
        return call_before(before, aten.select_scatter.default, base, changed, *args[1:])
    if target is aten.narrow and type(args[2]) is type(args[3]) is int and args[2] >= 0:
        return call_before(before, aten.slice_scatter.default, base, changed, args[1], args[2], args[2] + args[3])
    if target in (aten.transpose, aten.t):
        return call_before(before, view.target, changed, *args[1:])  # type: ignore[arg-type]
    if target is aten.permute:
        order = [dim % len(args[1]) for dim in args[1]]
        return call_before(before, aten.permute.default, changed, [order.index(dim) for dim in range(len(order))])
    if target in _MAY_COPY:
        return None
    if kind_of(view) is Kind.RESHAPE:
        return call_before(before, aten.reshape_as.default, changed, base)
    return changed if kind_of(view) is Kind.CAST else None


def _out_of_place(target: Any) -> Any:
    """`aten.add.Tensor` for `aten.add_.Tensor`. None where there is no such twin."""
    name, _, overload = target.__name__.partition(".")
    if target.namespace != "aten" or (
        torch.Tag.inplace_view in target.tags and target.overloadpacket not in _ONLY_RESHAPE
    ):
        return None
    twin = getattr(aten, f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_"), None)
    names = (f"Tensor_{overload}", overload)  # `pow_.Scalar` is `pow.Tensor_Scalar`
    pure = next((getattr(twin, each) for each in names if twin and each in twin.overloads()), None)
    if pure is None or writes_in_place(pure):
        return None
    return pure if [each.name for each in parameters(pure)] == [each.name for each in parameters(target)] else None
