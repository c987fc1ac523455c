"""The engine that runs a program operator by operator."""

from typing import NamedTuple

import torch
from torch import Tensor

from serrate.engine import DeviceLost
from serrate.engine.device import CPU, Staging, is_lost, is_out_of_memory
from serrate.engine.feeds import lay_out
from serrate.engine.lookup import lookups_for
from serrate.engine.program import Program, function_on
from serrate.rows import Array, Rows, Scores


class Inputs(NamedTuple):
    rows: int
    arrays: list[Array]  # each lookup's plan, then the feeds


class EagerEngine:
    def __init__(self, program: Program, device: torch.device = CPU) -> None:
        self._program, self._device = program, device
        self._lookups = lookups_for(program.pools, program.features, device)
        self._constants = program.constants_on(device)
        self._function = function_on(program.graph, device)
        self._staging = None if device == CPU else Staging(device)
        feeds = program.feeds
        self._on_host = [at - len(feeds) for at, feed in enumerate(feeds) if feed.part == "strides"]

    def prepare(self, rows: Rows) -> Inputs:
        arrays = [array for lookup in self._lookups for array in lookup.plan(rows)]
        return Inputs(len(rows), arrays + lay_out(self._program.feeds, rows))

    def run(self, inputs: Inputs) -> Scores:
        results = self.results(inputs)
        return {tap.name: tap.read(results, inputs.rows) for tap in self._program.taps}

    def results(self, inputs: Inputs) -> list[Array]:
        try:
            with torch.inference_mode():
                tensors = iter(self._send(inputs.arrays))
                pooled = [lookup.pool(tensors) for lookup in self._lookups]
                results = self._function(*self._constants, *pooled, *tensors)
                return [(each.float() if each.dtype is torch.bfloat16 else each).cpu().numpy() for each in results]
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise MemoryError(f"{self._device} has no memory for a batch of {inputs.rows} rows") from None
            if is_lost(self._device):
                raise DeviceLost(f"{self._device} faulted: {error}") from error
            raise

    def _send(self, arrays: list[Array]) -> list[Tensor]:
        if self._staging is None:
            return list(map(torch.from_numpy, arrays))
        tensors = self._staging.send(arrays)
        for at in self._on_host:  # reading shape metadata must not wait for the device
            tensors[at] = torch.from_numpy(arrays[at])
        return tensors
