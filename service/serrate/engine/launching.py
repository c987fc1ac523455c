"""A route on a GPU: one copy in, a CUDA graph for each run of stages that can be captured, and one copy out.

All the models on a device share one stream. So a batch has left the device's buffers before the next one enters them,
and no two graphs use cuBLAS's workspace at once.
"""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from serrate.core.rows import Array, Rows
from serrate.engine.buckets import bucket_of, padded
from serrate.engine.cuda_graphs import CudaGraph, GraphPool, Values, serving_stream
from serrate.engine.device import is_lost
from serrate.engine.route import Instruction, Route, Step
from serrate.engine.stage import is_fixed
from serrate.engine.staging import InputBuffer, Place, pack, unpack
from serrate.graph.program import Program

log = logging.getLogger(__name__)

_LEAST_INBOX_BYTES = 32 << 20  # a graph is captured again if its batch outgrows the buffer


class _Pinned:
    """Host memory that the device copies to or from by itself. It grows as needed."""

    def __init__(self) -> None:
        self.tensor = torch.empty(0, dtype=torch.uint8)
        self.array: Array = self.tensor.numpy()

    def first(self, size: int) -> Tensor:
        if size > len(self.array):
            self.tensor = torch.empty(1 << size.bit_length(), dtype=torch.uint8, pin_memory=True)
            self.array = self.tensor.numpy()
        return self.tensor[:size]


@dataclass
class _Slot:
    """What a batch has to itself while it is in flight."""

    started: Any
    finished: Any
    sent: _Pinned = field(default_factory=_Pinned)
    received: _Pinned = field(default_factory=_Pinned)


class DeviceContext:
    """The memory that a model's routes share on a device. Only one thread at a time may launch on it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.api = device, torch.get_device_module(device)
        self.stream = serving_stream(device)
        self.free: deque[_Slot] = deque()
        self.pool: GraphPool | None = None
        self.recordings: dict[Any, _Recording] = {}
        self._inbox = torch.empty(0, dtype=torch.uint8)

    def inbox(self, size: int) -> Tensor:
        if size >= len(self._inbox):
            size = max(_LEAST_INBOX_BYTES, 1 << size.bit_length())
            self._inbox = torch.empty(size, dtype=torch.uint8, device=self.device)
        return self._inbox

    def slot(self) -> _Slot:
        event = partial(self.api.Event, enable_timing=True, blocking=True)  # or else a wait spins on a core
        return self.free.pop() if self.free else _Slot(event(), event())

    def forget_graphs(self) -> None:
        """Once no batch is in flight. A pool is of no more use when its last graph has gone."""
        self.recordings, self.pool = {}, None


class PendingBatch(NamedTuple):
    """A batch that has been launched."""

    context: DeviceContext
    slot: _Slot
    rows: Rows  # as padded
    size: int
    places: list[Place]

    def wait(self) -> tuple[list[Array], float]:
        """Waits, once only. It gives the graph's results and flags, and the seconds that the device took."""
        context, slot = self.context, self.slot
        with context.api.device(context.device):
            slot.finished.synchronize()
            seconds = slot.started.elapsed_time(slot.finished) / 1000
        results = unpack(slot.received.array[: self.size].copy(), self.places)
        context.free.append(slot)
        return results, seconds


class _Segment(NamedTuple):
    """Calls that are captured together, or that are not."""

    calls: list[Instruction]
    captured: bool
    inputs: set[int]
    outputs: set[int]

    def run(self, packed: InputBuffer, inbox: Tensor, values: Values) -> Values:
        for run, reader, sources, results, _ in self.calls:
            given = [values[at] for at in sources] if reader is None else packed.tensors(reader, inbox)
            values.update(zip(range(results.start, results.stop), run(*given), strict=True))
        return {at: values[at] for at in self.outputs}


class _Recording(NamedTuple):
    inbox: Tensor
    graphs: dict[int, CudaGraph]
    """By segment."""


class DeviceRoute(Route):
    """With `buckets`, batches are padded to those and run as CUDA graphs, each captured when it is first needed."""

    def __init__(
        self, program: Program, steps: Sequence[Step], context: DeviceContext, buckets: Sequence[int] = ()
    ) -> None:
        super().__init__(program, steps, context.device)
        self.context, self._name = context, object()
        results = [*program.results.tensors, *program.results.flags]
        self._packed = last = self.value_count
        calls = sorted(self.calls, key=lambda call: call.reader is None or call.capturable)
        calls.append(Instruction(pack, None, self.result_places, slice(last, last + 2), all(map(is_fixed, results))))
        self._fixed = [call.capturable for call in self.calls if call.reader is not None]
        self._segments = _segments(calls, {last, last + 1})
        self.buckets = tuple(buckets) if any(segment.captured for segment in self._segments) else ()
        self.proved = False
        """Whether loading is over, so that nobody else will tell of a failure."""

    def launch(self, rows: Rows) -> PendingBatch:
        """Unless it captures, or a stage reads a value on the host, it does not wait for the device."""
        context, bucketed = self.context, None if self.failure else self._bucketed(rows)
        rows = rows if bucketed is None else bucketed
        packed = InputBuffer(self.read(rows), self._fixed, rows.index.size)
        with context.api.device(context.device), context.api.stream(context.stream), torch.inference_mode():
            slot = context.slot()  # after an error it is not used again, since a copy may be under way
            sent = slot.sent.first(packed.size)
            packed.write(slot.sent.array)
            recording = None if bucketed is None else self._recording(rows, packed, sent)
            slot.started.record(context.stream)
            values = self._run(packed, sent, recording or _Recording(context.inbox(packed.size), {}))
            packed, places = values[self._packed], values[self._packed + 1]
            slot.received.first(size := packed.numel()).copy_(packed, non_blocking=True)
            slot.finished.record(context.stream)
        return PendingBatch(context, slot, rows, size, places)

    def _bucketed(self, rows: Rows) -> Rows | None:
        """Where the host lays lists out for each row, the padding copies the row with the fewest ids."""
        if not (count := bucket_of(len(rows.index), self.buckets)):
            return None
        if all(self._fixed):
            return padded(rows, count, -1, bool(self.program.shared))
        rows = padded(rows, count, int(rows.lengths[rows.index].sum(1).argmin()), bool(self.program.shared))
        bounds = [bound for bound in self.program.signature.shapes.id_counts if bound.max is not None]
        return None if any(rows.lengths[rows.index[:, b.features]].sum() > b.max for b in bounds) else rows

    def _recording(self, rows: Rows, packed: InputBuffer, sent: Tensor) -> _Recording | None:
        requests = len(rows.requests or [0]) if self.program.shared else 0
        context, key = self.context, (self._name, len(rows.index), requests, packed.key)
        if (recording := context.recordings.get(key)) and packed.size < recording.inbox.numel():
            return recording
        recording = _Recording(context.inbox(packed.size), {})
        self._run(packed, sent, recording)  # libraries set themselves up at their first call, which can't be captured
        try:
            context.pool = context.pool or GraphPool(context.device)
            self._run(packed, sent, recording, context.pool)
        except Exception as error:
            context.pool = None
            if isinstance(error, torch.OutOfMemoryError) or is_lost(context.device):
                raise
            first = error.__context__ or error  # ending a broken capture fails too
            self.failure = f"capturing failed: {type(first).__name__}: {str(first).partition(chr(10))[0]:.200}"
            if self.proved:
                log.warning("a model now runs without CUDA graphs: %s", self.failure)
            return None
        if key in context.recordings:
            context.stream.synchronize()  # the graph that it replaces may be running
        context.recordings[key] = recording
        return recording

    def _run(self, packed: InputBuffer, sent: Tensor, recording: _Recording, pool: GraphPool | None = None) -> Values:
        """With a `pool`, it first captures each graph."""
        inbox, graphs = recording
        inbox[: packed.size].copy_(sent, non_blocking=True)
        values: Values = {}
        settled: set[int] = set()
        for at, segment in enumerate(self._segments):
            if pool and segment.captured:
                inputs = {place: values[place] for place in segment.inputs}
                graphs[at] = CudaGraph(partial(segment.run, packed, inbox), inputs, settled, pool)
                settled |= segment.outputs
            replayed = graphs[at].replay(values) if at in graphs else None
            values |= replayed or segment.run(packed, inbox, dict(values))
        return values


def _segments(calls: Sequence[Instruction], results: set[int]) -> list[_Segment]:
    """Inputs and lookups with no layers after them are not worth a graph, nor is packing alone."""
    segments, wanted = list[_Segment](), results
    for capturable, run in groupby(reversed(calls), attrgetter("capturable")):
        own = list(run)[::-1]
        made = {at for call in own for at in range(call.results.start, call.results.stop)}
        inputs = {at for call in own for at in call.sources} - made
        works = own[-1].reader is None and own[0].run is not pack
        segments.insert(0, _Segment(own, capturable and works, inputs, made & wanted))
        wanted = wanted | inputs
    return segments
