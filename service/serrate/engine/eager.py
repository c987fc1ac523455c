"""The engine: the lookups, and then the graph, operator by operator unless a faster form of it has been set."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from serrate.engine import DeviceLost
from serrate.engine.device import CPU, Staging, is_lost, is_out_of_memory
from serrate.engine.feeds import lay_out
from serrate.engine.lookup import Lookups
from serrate.engine.program import Function, Program, function_on
from serrate.engine.sharing import SHARED_FROM_ROWS, Towers
from serrate.rows import Array, Rows, Scores, offsets_of


class Inputs(NamedTuple):
    rows: int
    function: Function
    tensors: list[Tensor]  # the lookups' plans or, from tables on the host, their results as bytes; then the feeds
    receive: Callable[[], None] | None = None  # where they are on their way to a device


class EagerEngine:
    """With `tables_on_host` the lookups run on the CPU, and only their results go to the device.

    `lookups` stand in for the program's own, and run on the CPU too.
    """

    def __init__(
        self, program: Program, device: torch.device = CPU, tables_on_host: bool = False, lookups: Lookups | None = None
    ) -> None:
        self._program, self.device, self._tables_on_host = program, device, tables_on_host or lookups is not None
        self._lookups = lookups or Lookups(program.pools, program.features, CPU if tables_on_host else device)
        self._staging = None if device == CPU else Staging(device)
        self.overlaps = self._staging is not None
        self._on_host = [at for at, feed in enumerate(program.feeds) if feed.part == "strides"]
        self.constants = program.constants_on(device)
        self.function = function_on(program.graph, device)
        self.faster: dict[int, Function] = {}
        """By `rows.bit_length()`. Another thread may replace the whole dict."""
        self.towers: Towers | None = None

    def using(self, function: Function) -> Self:
        """An engine over the same weights that always runs `function`, and that may run beside this one."""
        twin = copy(self)
        twin.function, twin.faster, twin.towers = function, {}, None
        twin._staging = self._staging and Staging(self.device)
        return twin

    def prepare(self, rows: Rows) -> Inputs:
        count, feeds = len(rows), lay_out(self._program.feeds, rows)
        function = self.faster.get(count.bit_length(), self.function)
        if rows.shared and self.towers:
            sizes = np.array(rows.requests or [count])
            if count >= SHARED_FROM_ROWS * len(sizes) and (tower := self.towers.find(rows.shared)):
                function, feeds = tower, [*feeds, offsets_of(sizes)[:-1], np.arange(len(sizes)).repeat(sizes)]
        plans = self._lookups.plan(rows)
        if self._staging is None:
            return Inputs(count, function, list(map(torch.from_numpy, plans + feeds)))
        with self._explaining_faults(count):
            if self._tables_on_host:
                plans = [each.view(torch.uint8).numpy() for each in self._lookups.pool(map(torch.from_numpy, plans))]
            tensors, receive = self._staging.send(plans + feeds)
        for at in self._on_host:  # shape metadata
            tensors[len(plans) + at] = torch.from_numpy(feeds[at])
        return Inputs(count, function, tensors, receive)

    def run(self, inputs: Inputs) -> Scores:
        results = self.results(inputs)
        return {tap.name: tap.read(results, inputs.rows) for tap in self._program.taps}

    def results(self, inputs: Inputs) -> list[Array]:
        """Nothing waits for the device before the last line, unless the graph itself does."""
        with self._explaining_faults(inputs.rows), torch.inference_mode():
            tensors = iter(inputs.tensors)
            if inputs.receive:
                inputs.receive()
            if inputs.receive and self._tables_on_host:
                pooled = [next(tensors).view(pool.matrix.dtype) for pool in self._program.pools]
            else:
                pooled = self._lookups.pool(tensors)
            results = inputs.function(*self.constants, *pooled, *tensors)
            return [(each.float() if each.dtype is torch.bfloat16 else each).cpu().numpy() for each in results]

    @contextmanager
    def _explaining_faults(self, rows: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise MemoryError(f"{self.device} has no memory for a batch of {rows} rows") from None
            if is_lost(self.device):
                raise DeviceLost(f"{self.device} faulted: {error}") from error
            raise
