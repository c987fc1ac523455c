"""Puts a guard before every index that follows from the request, in any operator."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from serrate.graph.nodes import (
    DTYPE,
    EFFECT,
    FLAG,
    INPUT,
    RANK,
    WEIGHT,
    argument,
    aten,
    call_before,
    calls,
    downstream,
    packet,
    place_of,
)
from serrate.graph.operators import guard, require_unflagged
from serrate.graph.program import Draft, Program, Results, copy_of, results_of, set_results
from serrate.graph.traits import Kind, kind_of

_ALONG_DIM = "index_select gather scatter scatter_add scatter_reduce index_add index_copy index_reduce"
_INDEXERS = {  # whether a negative index counts from the end
    **{f"{name}{end}": False for name in _ALONG_DIM.split() for end in ("", "_")},
    **dict.fromkeys(("index_fill", "index_fill_", "take_along_dim"), True),
}
_SUBSCRIPTS = (aten.index, aten._unsafe_index, aten.index_put, aten.index_put_, aten._unsafe_index_put)
_DIVISIONS = (aten.floor_divide, aten.floor_divide_, aten.remainder, aten.remainder_, aten.fmod, aten.fmod_)
_LOSSES = (aten.cross_entropy_loss, aten.nll_loss, aten.nll_loss_nd, aten.nll_loss_forward)


def guard_indices(program: Program) -> Program:
    """A guard clamps the index, so that the batch runs on, and its flag tells whose request to refuse."""
    draft = Draft(program)
    set_results(draft.graph, Results(results_of(draft.graph).tensors, _guard(draft.graph)))
    for name, branch in program.weights.items():
        if isinstance(branch, fx.Graph):
            draft.weights[name] = branch = copy_of(branch)
            for flag in _guard(branch):
                call_before(flag.next, require_unflagged, flag, flag.meta[FLAG]).meta[EFFECT] = True
    return draft.finish()


def flag_of(guarded: fx.Node) -> fx.Node | None:
    return next((user for user in guarded.users if FLAG in user.meta), None)


def _guard(graph: fx.Graph) -> tuple[fx.Node, ...]:
    """Returns the flags."""
    from_request = downstream(graph, [n for n in graph.nodes if n.op == "placeholder" and WEIGHT not in n.meta])
    from_dense = downstream(graph, [n for n in graph.nodes if INPUT in n.meta and n.meta[INPUT].part == "dense"])
    flags = []
    for node in calls(graph):
        for place, index, size, wraps in _indices(node):
            if index in from_request and index.meta.get(DTYPE) not in (torch.bool, torch.uint8):
                size = size if isinstance(size, int | fx.Node) else call_before(node, *size)
                safe = _clamped(node, index, size, wraps)
                flags.append(call_before(node, aten.ne.Tensor, safe, index))
                flags[-1].meta[FLAG] = f"the model derives an index that is out of range for {place_of(node)}"
                _put(node, place, safe)
        if (divisor := _integer_divisor(node)) in from_request and divisor:
            flags.append(call_before(node, aten.eq.Scalar, divisor, 0))
            flags[-1].meta[FLAG] = f"the model divides an integer by zero, at {place_of(node)}"
            node.update_arg(1, call_before(node, aten.masked_fill.Scalar, divisor, flags[-1], 1))
        at = _place_of_counts(node)
        if at is not None and (counts := node.args[at]) in from_dense:  # the decoder vouches for the lengths of lists
            flags.append(call_before(node, aten.lt.Scalar, counts, 0))
            flags[-1].meta[FLAG] = f"the model derives a negative number for {place_of(node)}"
            _put(node, (at,), call_before(node, aten.clamp_min.default, counts, 0))
    return tuple(flags)


def _clamped(node: fx.Node, index: fx.Node, size: int | fx.Node, wraps: bool) -> fx.Node:
    """A loss takes one more value, which it ignores."""
    if (ignore_index := argument(node, "ignore_index")) is None:
        return call_before(node, guard, index, size, wraps)
    ignored = call_before(node, aten.eq.Scalar, index, ignore_index)
    safe = call_before(node, guard, call_before(node, aten.masked_fill.Scalar, index, ignored, 0), size, wraps)
    return call_before(node, aten.where.self, ignored, index, safe)


def _indices(node: fx.Node) -> Iterator[tuple[tuple[int, ...], fx.Node, Any, bool]]:
    """Each index: its place among the arguments, its node, its size or the call for that, and whether it wraps."""
    args: Any = node.args
    target = packet(node)
    name = getattr(target, "__name__", "")
    if target is aten.embedding or kind_of(node) is Kind.BAG:
        mapping = argument(node, "pruned_weights") and argument(node, "compressed_indices_mapping")
        yield (1,), args[1], (aten.sym_size.int, mapping or args[0], 0), False
    elif target in (aten.take, aten.put, aten.put_) or (name == "take_along_dim" and argument(node, "dim") is None):
        yield (1,), args[1], (aten.sym_numel.default, args[0]), target is not aten.take_along_dim
    elif name in _INDEXERS and target is getattr(aten, name) and args[0].meta.get(RANK) != 0:
        at = 1 if target is aten.take_along_dim else 2
        yield (at,), args[at], (aten.sym_size.int, args[0], argument(node, "dim")), _INDEXERS[name]
    elif target is aten.one_hot and (classes := argument(node, "num_classes")) != -1:
        yield (0,), args[0], classes, False
    elif target in _LOSSES and args[1].meta.get(DTYPE) is torch.int64:
        yield (1,), args[1], (aten.sym_size.int, args[0], min(1, args[0].meta[RANK] - 1)), False
    elif target in _SUBSCRIPTS:
        dim = 0
        for at, index in enumerate(args[1]):
            is_mask = index is not None and index.meta.get(DTYPE) in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield (1, at), index, (aten.sym_size.int, args[0], dim), True
            dim += index.meta[RANK] if is_mask else 1


def _put(node: fx.Node, place: tuple[int, ...], safe: fx.Node) -> None:
    old: Any = node.args[place[0]]
    node.update_arg(place[0], safe if len(place) == 1 else [*old[: place[1]], safe, *old[place[1] + 1 :]])


def _place_of_counts(node: fx.Node) -> int | None:
    """Which argument sets the size of the result by its entries, of which none may be negative."""
    if packet(node) is aten.one_hot:
        return 0 if argument(node, "num_classes") == -1 else None
    if node.target is aten.repeat_interleave.self_Tensor:
        return 1
    return 0 if node.target in (aten.bincount.default, aten.repeat_interleave.Tensor) else None


def _integer_divisor(node: fx.Node) -> fx.Node | None:
    """By zero, the CPU raises and a GPU gives any number."""
    rounds = packet(node) in (aten.div, aten.div_) and argument(node, "rounding_mode")
    if not (rounds or packet(node) in _DIVISIONS) or not isinstance(divisor := node.args[1], fx.Node):
        return None
    dtype = node.meta.get(DTYPE)
    return divisor if dtype and not dtype.is_floating_point and DTYPE in divisor.meta else None
