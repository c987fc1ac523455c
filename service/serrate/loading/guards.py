"""Checks an index just before the graph uses it, where decoding can't: on a GPU, a bad one kills the process."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from serrate.errors import IdOutOfRange, LoadError
from serrate.loading.inputs import NAMING
from serrate.loading.nodes import BAGS, CONSTANT, DTYPE, FEED, SHAPE, SIZES, argument, aten, spreading

_forgiving = ContextVar("forgiving", default=False)


def checked_ids(index: Tensor, least: int, size: int) -> Tensor:
    """For an index that follows from a request's values."""
    if _forgiving.get():
        return index.clamp(least, size - 1)
    return checked_positions(index, least, size)


def checked_positions(index: Tensor, least: int, size: int) -> Tensor:
    """For an index that follows from the lengths of its lists."""
    if index.numel():
        low, high = map(int, torch.aminmax(index))
        if low < least or high >= size:
            found = low if low < least else high
            raise IdOutOfRange(f"from this request the model derives the id {found}, for a table of 0 to {size - 1}")
    return index


GUARDS = (checked_ids, checked_positions)


@contextmanager
def forgiving() -> Iterator[None]:
    """Probes can't know which values the model's own arithmetic turns into valid ids, so theirs are clamped."""
    token = _forgiving.set(True)
    try:
        yield
    finally:
        _forgiving.reset(token)


def insert_guards(graph: fx.Graph) -> None:
    """A branch has no feeds of its own, so any of its inputs may hold a request's values."""
    inputs = [node for node in graph.nodes if node.op == "placeholder" and CONSTANT not in node.meta]
    values = [
        node for node in inputs if FEED not in node.meta or node.meta[FEED].part in ("values", "weights", "dense")
    ]
    from_request = spreading(graph, inputs, lambda _: True)
    from_values = spreading(graph, values, lambda node: node.target not in SIZES)
    for node in list(graph.nodes):
        if isinstance(node.meta.get(CONSTANT), fx.Graph):
            insert_guards(node.meta[CONSTANT])
        if node.target in BAGS and (offsets := argument(node, "offsets")) in values and FEED in offsets.meta:
            raise LoadError(f"a plain tensor gives an embedding bag its offsets: {NAMING}")
        for index, size, wraps in _lookups(node):
            if size and index in from_request and index.meta.get(DTYPE) not in (torch.bool, torch.uint8):
                with graph.inserting_before(node):
                    check = checked_ids if index in from_values else checked_positions
                    guard = graph.call_function(check, (index, -size * wraps, size))
                guard.meta.update({key: index.meta[key] for key in (SHAPE, DTYPE) if key in index.meta})
                node.replace_input_with(index, guard)


def _lookups(node: fx.Node) -> Iterator[tuple[fx.Node, int | None, bool]]:
    """Each index that `node` uses, the size that it indexes, and whether it may count from the end."""
    args: Any = node.args
    if node.target in (*BAGS, aten.embedding.default):
        yield args[1], args[0].meta[SHAPE][0], False
    elif node.target in (aten.index_select.default, aten.gather.default):
        yield args[2], (args[0].meta.get(SHAPE) or (None,) * 8)[args[1]], False
    elif node.target is aten.one_hot.default and isinstance(size := argument(node, "num_classes"), int):
        yield args[0], max(size, 0), False
    elif node.target is aten.index.Tensor:
        for index, size in zip(args[1], args[0].meta.get(SHAPE, ()), strict=False):
            if index is not None:
                yield index, size, True
