"""CUDA graphs: the dense part is recorded once for each of a few batch sizes, and replayed with one launch.

Lookups stay outside, so only rows are ever padded and no padding id exists. Only `record_on_gpu` needs a GPU.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from serrate.engine.program import Function
from serrate.signature import Shapes

Work: TypeAlias = Callable[[], Sequence[Tensor]]
Recorder: TypeAlias = Callable[[Work], tuple[Callable[[], None], Sequence[Tensor]]]
"""Returns what repeats the work on the same memory, and the tensors in which it leaves the results."""

_BUCKETS = (1, 8, 32, 128, 512, 2048)


def buckets_for(shapes: Shapes) -> list[int]:
    return sorted({shapes.nearest(rows) for rows in _BUCKETS})


class Replay:
    """Stands for `function` where rows are independent. Its results hold until the next call.

    `blanks` are inputs for the largest bucket, and every bucket uses their first rows. The padding is whatever earlier
    batches left there, which is always valid input.
    """

    def __init__(
        self,
        function: Function,
        constants: Sequence[Any],
        blanks: Sequence[Tensor],
        buckets: list[int],
        record: Recorder,
    ) -> None:
        self._function, self._buffers, self._buckets = function, blanks, buckets
        self._recorded = [record(partial(function, *constants, *(b[:rows] for b in blanks))) for rows in buckets]

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        batch = inputs[-len(self._buffers) :]
        rows = len(batch[0])
        bucket = bisect_left(self._buckets, rows)
        if bucket == len(self._buckets):
            return self._function(*inputs)
        for buffer, tensor in zip(self._buffers, batch, strict=True):
            buffer[:rows].copy_(tensor)
        repeat, results = self._recorded[bucket]
        repeat()
        return [result[:rows] for result in results]


def record_on_gpu(work: Work) -> tuple[Callable[[], None], Sequence[Tensor]]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # libraries set themselves up at their first call, which can't be recorded
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # other models go on serving
        results = work()
    return graph.replay, results
