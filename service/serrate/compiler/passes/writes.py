"""Rewrites operators that work in place as ones that don't, so that every value stays what it first was."""

import operator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from serrate.graph.dims import END
from serrate.graph.nodes import DTYPE, RANK, argument, aten, call_before, calls, nodes_in, packet
from serrate.graph.private import parameters, returns_view, writes_in_place
from serrate.graph.program import Draft, Program
from serrate.graph.traits import Kind, kind_of

_MAY_COPY = (aten.reshape, aten.reshape_as, aten.flatten, aten.ravel, aten.contiguous)  # as the strides decide
_DENSE = (aten.zeros, aten.ones, aten.full, aten.new_zeros, aten.new_ones, aten.new_full, aten.repeat, aten.embedding)
_WAS_VIEW = "was a view"  # a key of `meta`, on a reshape that stands for one that did not copy
_SPLITS = (aten.unbind, aten.split, aten.split_with_sizes, aten.chunk, aten.tensor_split)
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
    return program if not _writes(draft.graph) or _remove_all(draft.graph) else draft.finish()


def write_to_blame(program: Program) -> fx.Node | None:
    """In a program that still has writes, the one that kept `remove_writes` from removing them."""
    if not (writes := _writes(program.graph)):
        return None
    return _remove_all(Draft(program).graph) or writes[0]


def _writes(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in calls(graph) if writes_in_place(node.target)]


def _remove_all(graph: fx.Graph) -> fx.Node | None:
    """Stops at a write that it can't remove, and returns that. The graph is then of no use."""
    return next((write for write in _writes(graph) if not _remove(graph, write)), None)


def _remove(graph: fx.Graph, write: fx.Node) -> bool:
    """Compute the new value, carry it up through the views that led to it, and take later views from the result."""
    if packet(write) is aten.fill_diagonal_ and write.meta.get(RANK) == 2 and not argument(write, "wrap"):
        matrix, diagonal = write.all_input_nodes[0], call_before(write, aten.diagonal.default, write.args[0])
        write.replace_all_uses_with(matrix)
        write.target, write.args, write.kwargs = aten.fill_.Scalar, (diagonal, write.args[1]), {}
        write.meta[RANK] = 1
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
    tensors = (base for base in path if packet(base) not in _SPLITS)
    top = next(base for base in tensors if all(base in views.path(node) for node in read_later))

    computed = call_before(write, pure, *write.args, **write.kwargs)
    changed = call_before(write, aten.to.dtype, computed, written.meta.get(DTYPE) or write.meta[DTYPE])
    for view, base in pairwise(path[: path.index(top) + 1]):
        if (whole := _written_back(write, view, base, _described_as(view, changed))) is None:
            return False
        changed = whole
    fresh = {top: _described_as(top, _described_as(write, changed) if top is written else changed)}

    def current(node: fx.Node) -> fx.Node | None:
        """A view of the new value, so that it sees any later write. That value may have other strides."""
        if node not in fresh:
            if _may_copy(node) or (base := current(views.bases[node])) is None:
                return None
            target: Any = aten.reshape.default if node.target is aten.view.default else node.target
            fresh[node] = _described_as(node, call_before(write, target, base, *node.args[1:], **node.kwargs))
            fresh[node].meta[_WAS_VIEW] = True
        return fresh[node]

    for node in [*read_later, written]:
        if (made := current(node)) is None:
            return False
        node.replace_all_uses_with(made, lambda user: order.get(user, -1) > order[write])
    write.replace_all_uses_with(fresh[written])
    graph.erase_node(write)
    return True


def _described_as(old: fx.Node, new: fx.Node) -> fx.Node:
    new.meta.update({key: old.meta[key] for key in (DTYPE, RANK) if key in old.meta})
    return new


def _may_copy(node: fx.Node) -> bool:
    """Whether it takes the strides to tell if the node is a view of its operand."""
    return packet(node) in _MAY_COPY and _WAS_VIEW not in node.meta and packet(node.all_input_nodes[0]) not in _DENSE


def _written_back(before: fx.Node, view: fx.Node, base: fx.Node, changed: fx.Node) -> fx.Node | None:
    """`base`, once its `view` has become `changed`."""
    args: Any = view.args
    target, call = packet(view), partial(call_before, before)
    if target is operator.getitem:  # the parts of a split, with one of them changed
        return _with_part(before, base, args[1], changed)
    if target in _SPLITS:  # `_with_part` has joined them
        return changed
    if target is aten.slice:
        rest = [argument(view, name) for name in ("dim", "start", "end", "step")]
        whole = not rest[1] and rest[2] in (None, END) and rest[3] == 1
        return changed if whole else call(aten.slice_scatter.default, base, changed, *rest)
    if target is aten.select:
        return call(aten.select_scatter.default, base, changed, *args[1:])
    if target is aten.diagonal:
        return call(aten.diagonal_scatter.default, base, changed, *args[1:])
    if target is aten.narrow and type(args[2]) is type(args[3]) is int:
        end = args[2] + args[3]
        return call(aten.slice_scatter.default, base, changed, args[1], args[2], END if args[2] < 0 == end else end)
    if target in (aten.transpose, aten.swapaxes, aten.swapdims, aten.t, aten.mT, aten.numpy_T):
        return call(view.target, changed, *args[1:])  # type: ignore[arg-type]
    if target in (aten.movedim, aten.moveaxis):
        return call(view.target, changed, args[2], args[1])  # type: ignore[arg-type]
    if target is aten.permute:
        order = [dim % len(args[1]) for dim in args[1]]
        return call(aten.permute.default, changed, [order.index(dim) for dim in range(len(order))])
    if _may_copy(view):
        return None
    if kind_of(view) is Kind.RESHAPE:
        return call(aten.reshape_as.default, changed, base)
    return changed if kind_of(view) is Kind.CAST else None


def _with_part(before: fx.Node, split: fx.Node, at: int, changed: fx.Node) -> fx.Node | None:
    """What was split, with `changed` as that part."""
    if packet(split) not in _SPLITS:
        return None
    whole, dim = split.args[0], argument(split, "dim")
    if packet(split) is aten.unbind:
        return call_before(before, aten.select_scatter.default, whole, changed, dim, at)
    start: Any = 0
    for earlier in range(at + 1):
        size = call_before(before, aten.sym_size.int, call_before(before, operator.getitem, split, earlier), dim)
        span = start, (start := call_before(before, operator.add, start, size))
    return call_before(before, aten.slice_scatter.default, whole, changed, dim, *span)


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
