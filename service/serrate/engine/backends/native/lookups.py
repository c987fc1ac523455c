"""Lookups in a matrix of any format, straight from a batch's rows."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from serrate.core import extension
from serrate.core.rows import Array
from serrate.engine.backends import Kernel
from serrate.engine.stage import Stage
from serrate.graph.lookup import Lookup, LookupGroup, group_of, lookup
from serrate.graph.sensitivity import pinned_in
from serrate.graph.tables.matrices import Matrix
from serrate.graph.tables.table import TableKind


class NativeLookups:
    name = "native"

    def __init__(self, matrices: Mapping[TableKind, Matrix], first_rows: Mapping[str, int], threads: int) -> None:
        self._matrices, self._first_rows, self._threads = matrices, first_rows, threads

    def refusal(self, node: fx.Node) -> str | None:
        if node.target is not lookup:
            return "it takes only lookups"
        first = group_of(node).lookups[0]
        dtype = first.table.dtype
        if dtype != "float32" and (first.weighted or first.pooling == "mean"):
            return f"torch rounds the weights and means of {dtype} tables, and it does not"
        if first.pooling == "mean" and node in pinned_in(node.graph):
            return "a mean reaches a step, and it multiplies by a share where torch divides"
        return None if dtype in ("float32", "float16", "bfloat16") else f"its tables are {dtype}"

    def compile(self, stage: Stage) -> Kernel:
        groups = list(map(group_of, stage.nodes))
        calls = [self.pooling(group, stage.program.weights) for group in groups]
        dtypes = [getattr(torch, group.lookups[0].table.dtype) for group in groups]
        if set(dtypes) == {torch.float32}:
            fills = () if any(group.lookups[0].jagged for group in groups) else calls
            return Kernel(
                lambda rows: [call(rows) for call in calls], lambda rows: [rows], numpy=True, on_host=True, fills=fills
            )

        def narrowed(rows: Any) -> list[torch.Tensor]:
            return [torch.from_numpy(call(rows)).to(dtype) for call, dtype in zip(calls, dtypes, strict=True)]

        return Kernel(narrowed, lambda rows: [rows], on_host=True)

    def pooling(self, group: LookupGroup, weights: Mapping[str, torch.Tensor]) -> Callable[..., Array]:
        """From Rows, and perhaps a buffer to write them into, to the group's vectors as float32."""

        def position_weights(each: Lookup) -> list[float]:
            return weights[each.position_weights].float().tolist() if each.position_weights else []

        kind = group.lookups[0].table.kind
        held = {"exact": kind.dtype, "fp16": "float16"}.get(kind.format, kind.format)
        lookups = [(each, self._first_rows[each.table.name], position_weights(each)) for each in group.lookups]
        matrix = self._matrices[kind]
        data = matrix.data.view(torch.uint8).numpy()
        return extension.native.Pooling(data, held, kind.width, lookups, matrix.changed, self._threads).pool
