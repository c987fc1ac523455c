"""The engine: runs a batch along the route that its plan gives, and turns the results into scores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import fx

from serrate.engine.device import CPU, Staging, is_lost, is_out_of_memory
from serrate.engine.plan import Plan
from serrate.engine.route import Route
from serrate.errors import DeviceLost
from serrate.ir.nodes import FLAG, value
from serrate.rows import Array, FlaggedRows, Rows, Scores


@dataclass(slots=True)
class Staged:
    """A batch between `prepare` and `run`."""

    route: Route
    rows: Rows
    read: list[list[Any]]  # what the route has read of the rows
    receive: Callable[[], None] | None = None  # to call first, where that is on its way to a device
    padding: int = 0  # rows that the engine added; known after `run`
    device_seconds: float = 0.0  # likewise, and 0 on a CPU


class Engine:
    """Any thread may call an engine, but only one at a time, and each `prepare` is followed by its `run`."""

    def __init__(self, plan: Plan, device: torch.device = CPU) -> None:
        self.plan, self.device = plan, device
        """Another thread may replace the plan."""
        self._staging = None if device == CPU else Staging(device)
        self.in_flight = 1 if device == CPU else 3
        """How many batches may be between `prepare` and `run`. Above 1, each of the two has a thread of its own."""

    @property
    def buckets(self) -> tuple[int, ...]:
        """The row counts to which it pads a batch by itself, smallest first. They may change with the plan."""
        return ()

    def prepare(self, rows: Rows) -> Staged:
        """`rows` are already padded to a shape that the model takes."""
        route = self.plan.route_for(rows)
        try:
            read = route.read(rows)
            if self._staging is None:
                return Staged(route, rows, read)
            tensors, receive = self._staging.send([array for own in read for array in own if array is not None])
        except RuntimeError as error:
            self._explain(error, rows)
        sent = iter(tensors)
        return Staged(route, rows, [[None if array is None else next(sent) for array in own] for own in read], receive)

    def run(self, staged: Staged) -> Scores:
        """The scores of all the rows, padding included.

        Raises `FlaggedRows` where only some have none, `MemoryError` where a smaller batch may fit, `DeviceLost`, a
        `RequestError`, or whatever else the model raises.
        """
        route, rows, read, receive = staged.route, staged.rows, staged.read, staged.receive
        try:
            if route.numpy and not receive:
                results = route.run(read)
            else:
                with torch.inference_mode():
                    if receive:
                        receive()
                    results = route.run(read)
        except RuntimeError as error:
            self._explain(error, rows)
        count = len(rows.index)
        scores = {output.name: output.read(results, count) for output in route.program.outputs}
        if route.flags:
            flags = zip(route.flags, results[-len(route.flags) :], strict=True)
            if raised := [(node, flag) for node, flag in flags if flag.any()]:
                causes = {row: node.meta[FLAG] for node, flag in reversed(raised) for row in _rows_of(node, flag, rows)}
                raise FlaggedRows(scores, causes)
        return scores

    def score(self, rows: Rows) -> Scores:
        return self.run(self.prepare(rows))

    def _explain(self, error: RuntimeError, rows: Rows) -> NoReturn:
        if is_out_of_memory(error):
            raise MemoryError(f"{self.device} has no memory for a batch of {len(rows)} rows") from None
        if is_lost(self.device):
            raise DeviceLost(f"{self.device} faulted: {error}") from error
        raise error


def _rows_of(node: fx.Node, flag: Array, rows: Rows) -> list[int | None]:
    """Those that a flag is set in, or None where its entries are no row's own."""
    axis = value(node).axis
    if not axis.batched or axis.mask:
        return [None]
    owners = np.arange(len(rows))
    if axis.lists:
        owners = np.tile(owners, len(axis.lists)).repeat(rows.lengths[rows.index[:, axis.lists].T.ravel()])
    entries = flag.nonzero()[axis.dim] // axis.inner % len(owners)
    return list(map(int, np.unique(owners[entries])))
