"""The engine: runs a batch along the route that its plan gives, and turns the results into scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import fx

from serrate.core.rows import Array, Column, FlaggedRows, Rows, Scores
from serrate.core.search import Search
from serrate.engine.device import CPU, is_lost, is_out_of_memory, make_current
from serrate.engine.launching import DeviceRoute, PendingBatch
from serrate.engine.plan import Plan
from serrate.engine.retrieval.retriever import Retriever
from serrate.engine.route import Route
from serrate.errors import DeviceLost, NotReady, RequestError
from serrate.graph.nodes import FLAG, value


@dataclass(slots=True)
class Staged:
    """A batch between `prepare` and `run`."""

    route: Route
    rows: Rows
    work: PendingBatch | list[list[Any]]  # on a CPU, what the route has read of the rows
    padding: int = 0  # rows that the engine added; known after `run`
    device_seconds: float = 0.0  # likewise, and 0 on a CPU


class Engine:
    """One thread at a time may `prepare`, and each `prepare` is followed by its `run`, in the same order."""

    def __init__(self, plan: Plan, device: torch.device = CPU) -> None:
        self.plan, self.device = plan, device
        """Another thread may replace the plan."""
        self.in_flight = 1 if device == CPU else 3
        """How many batches may be between `prepare` and `run`. Above 1, each of the two has a thread of its own."""
        self.retriever: Callable[[], Retriever | None] = lambda: None
        """Gives the one for the items that now serve. It is replaced only between batches."""

    @property
    def buckets(self) -> tuple[int, ...]:
        """The row counts to which it pads a batch by itself, smallest first. They may change with the plan."""
        route = self.plan.routes[-1]
        return route.buckets if isinstance(route, DeviceRoute) else ()

    def prepare(self, rows: Rows) -> Staged:
        """`rows` are already padded to a shape that the model takes. On a GPU this launches the batch."""
        route, retriever = self.plan.route_for(rows), rows.items and self.retriever()
        try:
            if retriever and (held := retriever.candidates) and (with_sides := held.with_sides(rows)):
                return Staged(held.route, rows, held.route.read(with_sides))
            return Staged(route, rows, route.launch(rows) if isinstance(route, DeviceRoute) else route.read(rows))
        except RuntimeError as error:
            self._explain(error, rows)

    def run(self, staged: Staged) -> Scores:
        """The scores of all the rows that `prepare` was given. On a GPU this waits for them.

        Raises `FlaggedRows` where only some have none, `MemoryError` where a smaller batch may fit, `DeviceLost`, a
        `RequestError`, or whatever else the model raises.
        """
        route, rows, work = staged.route, staged.rows, staged.work
        count = len(rows.index)
        try:
            if isinstance(work, PendingBatch):
                (results, staged.device_seconds), rows = work.wait(), work.rows
                staged.padding = len(rows.index) - count
            elif route.numpy:
                results = route.run(work)
            else:
                with torch.inference_mode():
                    results = route.run(work)
        except RuntimeError as error:
            self._explain(error, rows)
        scores = {output.name: output.read(results, count + staged.padding) for output in route.program.outputs}
        if staged.padding:
            scores = {name: _first_rows(column, count) for name, column in scores.items()}
        if route.flags:
            flags = zip(route.flags, results[-len(route.flags) :], strict=True)
            if raised := [(node, flag) for node, flag in flags if flag.any()]:
                causes = {row: node.meta[FLAG] for node, flag in reversed(raised) for row in _rows_of(node, flag, rows)}
                if causes := {row: cause for row, cause in causes.items() if row is None or row < count}:
                    raise FlaggedRows(scores, causes)
        return scores

    def score(self, rows: Rows) -> Scores:
        return self.run(self.prepare(rows))

    def search(self, users: Rows, searches: Sequence[Search]) -> list[Scores | RequestError]:
        """Runs a batch of retrievals, as `Retriever.search`. It raises as `run` does."""
        if not (retriever := self.retriever()):
            raise NotReady("the model has just lost its stored items")
        try:
            make_current(self.device)
            return retriever.search(users, searches)
        except RuntimeError as error:
            self._explain(error, users)

    def _explain(self, error: RuntimeError, rows: Rows) -> NoReturn:
        if is_out_of_memory(error):
            raise MemoryError(f"{self.device} has no memory for a batch of {len(rows)} rows") from None
        if is_lost(self.device):
            raise DeviceLost(f"{self.device} faulted: {error}") from error
        raise error


def _first_rows(column: Column, count: int) -> Column:
    values, lengths = column
    return Column(values[:count]) if lengths is None else Column(values[: lengths[:count].sum()], lengths[:count])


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
