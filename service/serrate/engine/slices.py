"""Runs a stage on a few rows at a time, so that what its layers hand each other stays in the processor's cache."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import fx

from serrate.engine.backends import Kernel
from serrate.engine.stage import Stage, has_fixed_shapes
from serrate.graph.nodes import value
from serrate.graph.traits import Kind, kind_of

_MOST_ROWS = 512  # a longer slice would seldom apply


def rows_in_a_slice(stage: Stage, numbers: int) -> int | None:
    """So that its largest tensor has about that many numbers. None where the stage can't be cut, or need not be."""
    tensors = [node for node in (*stage.inputs, *stage.nodes) if value(node).dtype]
    whole = [node for node in stage.inputs if not _has_rows(node)]
    if (
        stage.program.signature.shapes.min_rows > 1
        or not all(map(has_fixed_shapes, tensors))
        or not all(value(node).dtype for node in whole)  # a size may be that of the whole batch
        or not all(map(_has_rows, stage.outputs))
        or any(value(node).axis.outer > 1 for node in (*stage.inputs, *stage.outputs) if _has_rows(node))
        or not any(map(_has_rows, stage.inputs))
        or not any(kind_of(node) is Kind.PRODUCT for node in stage.nodes)
    ):
        return None
    largest = max(math.prod(value(node).shape) for node in tensors if _has_rows(node))
    rows = max(1, numbers * stage.program.example_rows // max(largest, 1))
    return rows if rows <= _MOST_ROWS else None


def in_slices(stage: Stage, kernel: Kernel, rows: int) -> Kernel:
    axes = {at: value(node).axis for at, node in enumerate(stage.inputs) if _has_rows(node)}
    cuts = [(at, (slice(None),) * axis.dim, axis.inner) for at, axis in axes.items()]
    first, axis = next(iter(axes.items()))
    dims, whole = [value(node).axis.dim for node in stage.outputs], kernel.run
    join: Any = np.concatenate if kernel.numpy else torch.cat

    def run(*inputs: Any) -> Sequence[Any]:
        count = inputs[first].shape[axis.dim] // axis.inner
        if count <= rows:
            return whole(*inputs)
        slices, given, results = -(-count // rows), list(inputs), []
        for start, end in pairwise(count * at // slices for at in range(slices + 1)):
            for at, before, inner in cuts:
                given[at] = inputs[at][*before, start * inner : end * inner]
            results.append(whole(*given))
        return list(map(join, zip(*results, strict=True), dims))

    return replace(kernel, run=run, slice_rows=rows)


def _has_rows(node: fx.Node) -> bool:
    known = value(node)
    return bool(known.dtype) and known.axis.kind == "row" and not known.per_request
