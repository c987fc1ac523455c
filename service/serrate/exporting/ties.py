"""Finds the rows in which a model ranks items that tie, so that rounding alone decides which of them comes first."""

import operator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx

from serrate.core.rows import Rows
from serrate.graph.interpreter import trace
from serrate.graph.nodes import argument, aten, packet
from serrate.graph.program import Program

_ROUNDINGS = 16  # by which two numbers may differ and still tie
_FIRST = (aten.argmax, aten.max, aten.argmin, aten.min)


def tied_rows(program: Program, rows: Rows) -> NDArray[np.bool_]:
    """(rows,) in the graph as it was exported. A tie among values that don't lie row after row counts for all."""
    tied = np.zeros(len(rows), np.bool_)
    rankings = [node for node in program.graph.nodes if _gives_places(node)]
    for node, result in trace(program, rows) if rankings else ():
        for ranking in (each for each in rankings if each.args[0] is node):
            if result.is_floating_point() and result.numel():
                ties = _ties(ranking, result)
                by_row = ties.dim() and len(ties) == len(rows)
                tied |= ties.reshape(len(rows) if by_row else 1, -1).any(1).numpy()
    return tied


def _gives_places(node: fx.Node) -> bool:
    if packet(node) in (aten.topk, aten.sort, aten.max, aten.min):
        return any(user.target is operator.getitem and user.args[1] == 1 for user in node.users)
    return packet(node) in (aten.argsort, aten.argmax, aten.argmin)


def _ties(ranking: fx.Node, scores: Tensor) -> Tensor:
    """For each list that is ranked, whether an item that is picked ties with the next."""
    dim, target = argument(ranking, "dim"), packet(ranking)
    lists = scores.flatten() if dim is None or not scores.dim() else scores.movedim(dim, -1)
    count = 1 if target in _FIRST else argument(ranking, "k")
    largest = target in (aten.argmax, aten.max) or bool(argument(ranking, "largest"))
    picked = lists.sort(descending=largest).values[..., : count + 1 if isinstance(count, int) else None]
    typical = picked.nan_to_num(0, 0, 0).abs().median(-1, keepdim=True).values
    rounding = torch.finfo(scores.dtype).eps * (_ROUNDINGS if scores.dtype.itemsize > 2 else 1)
    first, second = picked[..., :-1], picked[..., 1:]
    gap = (first - second).abs()
    return ((first == second) | (gap.isfinite() & (gap <= rounding * (first.abs() + typical)))).any(-1)
