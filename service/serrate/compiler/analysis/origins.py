"""Follows a request's ids through selects, casts, stacks, constant offsets and remainders."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from serrate.compiler.analysis.facts import Cells, Facts, Stream, constant_of, facts
from serrate.graph.nodes import WEIGHT, argument, aten, nodes_in, packet
from serrate.graph.traits import MOVES, Kind, kind_of

INDEX_DTYPES = ("int32", "int64")
_MOST_CELLS = 1 << 20
_LARGEST_OFFSET = 1 << 31  # so that adding it to an id in range overflows nothing


def with_origin(node: fx.Node, found: Facts, results: Mapping[fx.Node, Any]) -> Facts:
    """`found`, with what it holds of the request's ids. `results` are those of the example."""
    sources = [facts(source) for source in nodes_in(node.args[:1])]
    if not sources or not (found.axis.batched or found.parts):
        return found
    source, kind, target = sources[0], kind_of(node), packet(node)
    if kind is Kind.CAST:
        return _cast(source, found)
    if kind in MOVES:
        return _moved(node, sources, found, results)
    if found.dtype not in INDEX_DTYPES or source.dtype not in INDEX_DTYPES:
        return found
    if target in (aten.add, aten.sub) and argument(node, "alpha") == 1:
        operand, other = node.args[:2]
        if target is aten.add and source.constant is not None:
            operand, other = other, operand
        if isinstance(operand, fx.Node) and (amount := constant_of(other)) is not None:
            return _shifted(facts(operand), found, torch.as_tensor(amount).long() * (1 if target is aten.add else -1))
    if target is aten.remainder and type(modulus := constant_of(node.args[1])) is int and modulus > 0:
        return _hashed(source, replace(found, bounds=(0, modulus - 1)), modulus)
    if target in (aten.clamp, aten.clip):
        low, high = argument(node, "min"), argument(node, "max")
        if type(low) is int and type(high) is int:
            return replace(found, bounds=(min(low, high), high))
    return found


def move(node: fx.Node, stand_in: Callable[[fx.Node], Tensor], other: Callable[[fx.Node], Any]) -> Any:
    """What an operator that only moves values makes of stand-ins for them. `other` gives its other arguments."""
    target: Any = aten.reshape.default if node.target is aten.view.default else node.target
    rest, kwargs = fx.map_arg((node.args[1:], node.kwargs), other)
    return target(fx.map_arg(node.args[0], stand_in), *rest, **kwargs)


def _cast(source: Facts, found: Facts) -> Facts:
    kept = replace(found, streams=source.streams, cells=source.cells, narrowed=source.narrowed, bounds=source.bounds)
    if source.dtype == found.dtype:
        return kept
    if found.dtype in INDEX_DTYPES and not any(s and "weights" in s.holds for s in source.streams):
        whole = found.dtype == "int64" and "float" not in str(source.dtype)
        fits = source.bounds and max(map(abs, source.bounds)) < 2**31
        return replace(kept, narrowed=source.narrowed or not whole, bounds=source.bounds if whole or fits else None)
    if "float" in str(found.dtype):  # a lookup gives weights its table's dtype anyway
        weights = tuple(stream if stream and "weights" in stream.holds else None for stream in source.streams)
        return replace(found, streams=weights, narrowed=source.narrowed or found.dtype in ("float16", "bfloat16"))
    return found


def _moved(node: fx.Node, sources: list[Facts], found: Facts, results: Mapping[fx.Node, Any]) -> Facts:
    source, index = sources[0], next((n for n in nodes_in(node.args[1:]) if facts(n).streams), None)
    if index and WEIGHT in (table := node.all_input_nodes[0]).meta and len(source.shape) == 1 == len(found.shape):
        streams = [s if s and s.holds == "positions" else None for s in facts(index).streams]
        read = [s and Stream(s.feature, "position weights", table.meta[WEIGHT]) for s in streams]
        return replace(found, streams=tuple(read)) if kind_of(node) is Kind.GATHER else found
    if len(sources) == 1 and not found.parts:
        found = replace(found, bounds=source.bounds)
    if kind_of(node) is Kind.RESHAPE:
        found = replace(found, streams=source.streams, narrowed=source.narrowed)
    dtypes = {each.dtype for each in (*sources, *(found.parts or [found]))}
    steered = any(facts(n).dtype and facts(n).constant is None for n in nodes_in(node.args[1:]))
    if not any(each.cells for each in sources) or len(dtypes) > 1 or (steered and kind_of(node) is Kind.GATHER):
        return found
    if sum(result.numel() for result in _listed(results[node])) > _MOST_CELLS:
        return found

    def layer(at: int) -> list[Tensor]:
        def stand_in(each: fx.Node) -> Tensor:
            cells = facts(each).cells
            return cells[at] if cells else torch.zeros(facts(each).shape, dtype=torch.int64)

        return _listed(move(node, stand_in, results.__getitem__))

    narrowed, moved = any(each.narrowed for each in sources), map(Cells, *map(layer, range(3)))
    if found.parts is None:
        return replace(found, cells=next(moved), narrowed=narrowed)
    parts = [
        replace(p, cells=cells if p.axis.batched else None, narrowed=narrowed)
        for p, cells in zip(found.parts, moved, strict=True)
    ]
    return replace(found, parts=tuple(parts))


def _shifted(source: Facts, found: Facts, amount: Tensor) -> Facts:
    if not amount.numel() or source.dtype not in INDEX_DTYPES or amount.abs().max() >= _LARGEST_OFFSET:
        return found
    if source.bounds and found.dtype == "int64" and max(map(abs, source.bounds)) < 2**62:
        found = replace(found, bounds=(source.bounds[0] + int(amount.min()), source.bounds[1] + int(amount.max())))
    found = replace(found, narrowed=source.narrowed)
    if cells := source.cells:
        shifted = (cells.columns, cells.offsets + amount, cells.moduli)
        return replace(found, cells=Cells(*(layer.broadcast_to(found.shape) for layer in shifted)))
    if amount.numel() > 1:
        return found
    by = int(amount)
    return replace(
        found, streams=tuple(s and replace(s, offset=s.offset + by, pad_id=s.pad_id + by) for s in _ids(source))
    )


def _hashed(source: Facts, found: Facts, modulus: int) -> Facts:
    if source.narrowed:
        return found
    if cells := source.cells:
        plain = (cells.offsets == 0) & (cells.moduli == 0)
        return replace(found, cells=Cells(cells.columns * plain, cells.offsets * 0, plain * modulus))
    plain_ids = [s if s and not s.offset and not s.modulus else None for s in _ids(source)]
    return replace(
        found, streams=tuple(s and replace(s, modulus=modulus, pad_id=s.pad_id % modulus) for s in plain_ids)
    )


def _ids(source: Facts) -> list[Stream | None]:
    return [stream if stream and stream.holds == "ids" else None for stream in source.streams]


def _listed(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)
