"""Lookups in tables that a GPU does not hold. Their vectors go to it with the rest of the batch, in the one copy."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, fx

from serrate.core.rows import Array, Rows
from serrate.engine.backends import Backend, Blank, Kernel
from serrate.engine.stage import Stage
from serrate.graph.lookup import group_of, lookup, lookups_in


class _PlacedLookups:
    """It takes the groups whose tables lie on just those sides, each of which has a back end. True is the host."""

    def __init__(self, on_host: Collection[str], sides: dict[bool, Backend]) -> None:
        self._on_host, self._sides = on_host, sides
        self.name = " and ".join(dict.fromkeys(backend.name for backend in sides.values()))

    def refusal(self, node: fx.Node) -> str | None:
        if {each.table.name in self._on_host for each in lookups_in(node)} != self._sides.keys():
            return "it takes only lookups"
        return next(filter(None, (backend.refusal(node) for backend in self._sides.values())), None)

    def compile(self, stage: Stage) -> Kernel:
        compilers = {side: backend.compile for side, backend in self._sides.items()}
        return placed_kernel(stage, self._on_host, compilers)


def lookup_backends(on_host: Collection[str], host: Backend, device: Backend) -> list[Backend]:
    """For a model that has tables on both sides."""
    return [_PlacedLookups(on_host, sides) for sides in ({False: device, True: host}, {False: device}, {True: host})]


def placed_kernel(
    stage: Stage, on_host: Collection[str], compilers: Mapping[bool, Callable[[Stage], Kernel]]
) -> Kernel:
    """A group's tables may lie on both sides. The device then puts its columns together."""
    parts: dict[bool, list[fx.Node]] = {True: [], False: []}
    layouts, graph = list[list[tuple[bool, int, int, int]]](), fx.Graph()  # each run's side, part, start and width
    for node in stage.nodes:
        group, starts = group_of(node), {True: 0, False: 0}
        layouts.append([])
        for side, run in groupby(group.lookups, lambda each: each.table.name in on_host):
            width = sum(each.slots * each.table.width for each in run)
            layouts[-1].append((side, len(parts[side]), starts[side], width))
            starts[side] += width
        for side, nodes in parts.items():
            if own := tuple(each for each in group.lookups if (each.table.name in on_host) == side):
                nodes.append(graph.call_function(lookup, (cast(Any, replace(group, lookups=own)),)))
                nodes[-1].meta.update(node.meta)
    if not all(parts.values()):
        return compilers[bool(parts[True])](stage)
    hosts, devices = (Stage(stage.program, tuple(nodes), tuple(nodes)) for nodes in parts.values())
    sent, there = sending(hosts, compilers[True](hosts)), compilers[False](devices)

    def read(rows: Rows) -> list[Any]:
        assert sent.read and there.read  # noqa: PT018
        return [*sent.read(rows), *there.read(rows)]

    def run_both(*given: Any) -> list[Tensor]:
        count = len(hosts.nodes)
        found = {True: sent.run(*given[:count]), False: there.run(*given[count:])}
        spans = ([found[side][at].narrow(1, start, width) for side, at, start, width in own] for own in layouts)
        return [torch.cat(own, 1) if len(own) > 1 else own[0] for own in spans]

    return Kernel(run_both, read, capturable=there.capturable)


def sending(stage: Stage, kernel: Kernel) -> Kernel:
    """Of a kernel that is `on_host`. All its work is then in `read`, which gives an array for each node."""
    if kernel.fills:
        return Kernel(lambda *sent: sent, partial(_blanks, stage, kernel), capturable=kernel.capturable)
    dtypes = [getattr(torch, group_of(node).lookups[0].table.dtype) for node in stage.nodes]
    return Kernel(partial(_from_bytes, dtypes), partial(_as_bytes, kernel), capturable=kernel.capturable)


def _blanks(stage: Stage, kernel: Kernel, rows: Rows) -> list[Blank]:
    pairs = zip(stage.nodes, kernel.fills, strict=True)
    return [Blank((len(rows), group_of(node).width), np.dtype(np.float32), partial(fill, rows)) for node, fill in pairs]


def _as_bytes(kernel: Kernel, rows: Rows) -> list[Array]:
    """NumPy has no bfloat16."""
    assert kernel.read
    given = [
        each if kernel.numpy or type(each) is not np.ndarray else torch.from_numpy(each) for each in kernel.read(rows)
    ]
    tensors = map(torch.as_tensor, kernel.run(*given))  # an empty array has strides of 0, which allow no such view
    return [(each if each.numel() else each.new_empty(each.shape)).view(torch.uint8).numpy() for each in tensors]


def _from_bytes(dtypes: Sequence[torch.dtype], *sent: Tensor) -> list[Tensor]:
    return list(map(Tensor.view, sent, dtypes))
