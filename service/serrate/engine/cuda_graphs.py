"""CUDA graphs: a kernel of fixed shapes is recorded once for each of a few batch sizes, and replayed with one launch.

Lookups stay outside, so only rows are ever padded and no padding id exists. Only `GpuRecorder` needs a GPU.
"""

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import TypeAlias

import torch
from torch import Tensor, fx

from serrate.engine.stage import Stage, has_fixed_shapes
from serrate.ir.nodes import value
from serrate.ir.operators import spread
from serrate.ir.traits import kind_of
from serrate.ir.values import Axis
from serrate.signature import Shapes

Work: TypeAlias = Callable[[], Sequence[Tensor]]
Recording: TypeAlias = tuple[Callable[[], None], Sequence[Tensor]]
"""What repeats the work on the same memory, and the tensors in which it leaves the results."""

_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)


def buckets_for(shapes: Shapes) -> list[int]:
    return sorted({shapes.nearest(rows) for rows in _BUCKETS})


def can_record(node: fx.Node) -> bool:
    """`spread` has two batch sizes, and an operator that serrate does not know may wait for the device."""
    known = kind_of(node) and not str(node.target).startswith(("quantized.", "aten.one_hot", "aten.index_put"))
    return bool(known) and node.target is not spread and has_fixed_shapes(node)


def is_recordable(stage: Stage) -> bool:
    edges = [value(node).axis for node in (*stage.inputs, *stage.outputs)]
    tensors = [node for node in stage.nodes if value(node).dtype]
    return bool(stage.inputs) and all(map(can_record, tensors)) and all(e.kind == "row" and e.outer == 1 for e in edges)


class Replay:
    """Stands for the `run` of a stage that `is_recordable`. Its results hold until the next call.

    A bucket is recorded at its first use. Its padding is whatever earlier batches left there, which is valid input.
    """

    def __init__(self, stage: Stage, run: Callable[..., Sequence[Tensor]], record: Callable[[Work], Recording]) -> None:
        self._run, self._record = run, record
        self._inputs, self._outputs = ([value(node).axis for node in edge] for edge in (stage.inputs, stage.outputs))
        self._buckets = buckets_for(stage.program.signature.shapes)
        self._recorded: dict[int, tuple[list[Tensor], Recording]] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        rows = inputs[0].shape[self._inputs[0].dim] // self._inputs[0].inner
        if (at := bisect_left(self._buckets, rows)) == len(self._buckets):
            return self._run(*inputs)
        if at not in self._recorded:
            buffers = [self._filled(tensor, axis.dim, axis.inner, at) for tensor, axis in self._with_axes(inputs)]
            self._recorded[at] = buffers, self._record(partial(self._run, *buffers))
        buffers, (repeat, results) = self._recorded[at]
        if rows < self._buckets[at]:
            buffers = [buffer.narrow(axis.dim, 0, rows * axis.inner) for buffer, axis in self._with_axes(buffers)]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor)
        repeat()
        return [each.narrow(axis.dim, 0, rows * axis.inner) for each, axis in zip(results, self._outputs, strict=True)]

    def _with_axes(self, tensors: Sequence[Tensor]) -> Iterable[tuple[Tensor, Axis]]:
        return zip(tensors, self._inputs, strict=True)

    def _filled(self, tensor: Tensor, dim: int, inner: int, bucket: int) -> Tensor:
        """With copies of its first row."""
        times = [self._buckets[bucket] if at == dim else 1 for at in range(tensor.dim())]
        return tensor.narrow(dim, 0, inner).repeat(times)


class GpuRecorder:
    """Its recordings share their memory, so only one of them may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Recording:
        with _ONE_AT_A_TIME, torch.cuda.device(self._device):
            stream, graph = _stream_of(self._device), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                work()  # libraries set themselves up at their first call, which can't be recorded
                stream.synchronize()
                graph.capture_begin(self._pool, capture_error_mode="thread_local")  # other models go on serving
                try:
                    results = work()
                finally:
                    graph.capture_end()
        return graph.replay, results


_ONE_AT_A_TIME = threading.Lock()


@cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
