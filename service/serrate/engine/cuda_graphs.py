"""CUDA graphs: which operators can be captured, and a run of kernels that is replayed with one launch."""

import gc
import operator
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from serrate.engine.device import CAPTURE_LOCK
from serrate.engine.stage import Stage, has_fixed_shapes, is_fixed
from serrate.graph import jagged, private
from serrate.graph.lookup import lookup
from serrate.graph.nodes import argument, aten, nodes_in, packet, value
from serrate.graph.operators import ARITHMETIC, guard, spread
from serrate.graph.quantised import dequantise
from serrate.graph.traits import kind_of

Values = dict[int, Any]

_STREAMS_PER_PRIORITY = 32  # torch deals out these in turn, and makes no others
_CAPTURE_PRIORITIES = (0, -2, -3)

_NEVER_WAIT = {
    *(guard, spread, dequantise, lookup, operator.getitem, *ARITHMETIC.values()),
    *(jagged.asynchronous_complete_cumsum, jagged.asynchronous_inclusive_cumsum, jagged.regroup_keyed_tensor),
}
"""Of the functions that are not torch's operators."""
_WAIT = """
    item _local_scalar_dense nonzero_numpy where.default isin mode median nanmedian quantile nanquantile segment_reduce
    repeat_interleave.Tensor repeat_interleave.self_Tensor masked_fill.Tensor index_fill.int_Tensor narrow.Tensor
    tensor_split.tensor_indices_or_sections linalg_matrix_norm index_reduce cdist binary_cross_entropy
"""
"""On CUDA these may read a tensor's value on the host."""
_WAITING = frozenset(f"aten.{name}" for name in _WAIT.split())


def can_capture(node: fx.Node) -> bool:
    """An operator that serrate does not know may wait for the device."""
    target = node.target
    if not _has_fixed_operands(node):
        return False
    if getattr(target, "namespace", "") != "aten":
        return target in _NEVER_WAIT
    if target is aten.sym_size.int:
        return True
    if not kind_of(node) or not _WAITING.isdisjoint([str(target), str(packet(node))]):
        return False
    if packet(node) in (aten.index, aten._unsafe_index, aten.index_put, aten._unsafe_index_put):
        masks = [index for index in nodes_in(argument(node, "indices")) if value(index).dtype in ("bool", "uint8")]
        return not masks and not argument(node, "accumulate")
    return packet(node) is not aten.one_hot or argument(node, "num_classes") != -1


def _has_fixed_operands(node: fx.Node) -> bool:
    """A size that is worked out from the number of rows counts, though the analysis calls most sizes mixed."""
    if node.target is aten.sym_size.int or node.target in ARITHMETIC.values():
        return all(is_fixed(each) if value(each).dtype else _has_fixed_operands(each) for each in node.all_input_nodes)
    return has_fixed_shapes(node)


def is_capturable(stage: Stage) -> bool:
    return all(map(can_capture, stage.nodes))


class GraphPool:
    """Memory that some of one model's graphs share, and a stream on which no other pool's are captured.

    cuBLAS has a workspace for each stream, and torch frees it with any graph that was captured there. A graph of
    another pool would go on using the freed memory. Nothing ever runs on the stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self._handle = self._api.graph_pool_handle()
        with CAPTURE_LOCK:
            taken = {serving_stream(device), *_TAKEN_STREAMS.values()}
            self.stream: Any = next((stream for stream in _capture_streams(device) if stream not in taken), None)
            if self.stream is None:
                raise RuntimeError(f"{device} has so many models that torch has no stream left to capture on")
            _TAKEN_STREAMS[self] = self.stream
            self._reset_stream()

    def capture(self, work: Callable[[], Values]) -> tuple[Any, Values]:
        """torch's graph of `work`, and its results. After an error the pool is of no more use."""
        graph = self._api.CUDAGraph()
        with CAPTURE_LOCK, self._api.stream(self.stream), _no_collections():
            graph.capture_begin(self._handle, capture_error_mode="thread_local")  # other models go on serving
            try:
                return graph, work()
            finally:
                try:
                    graph.capture_end()
                except RuntimeError:
                    private.abandon_capture(graph, self._device, self._handle)
                    self._reset_stream()
                    raise

    def _reset_stream(self) -> None:
        """Captures a graph and drops it, which frees the workspace and ends a failed capture's hold on the RNG."""
        graph = self._api.CUDAGraph()
        with self._api.stream(self.stream), torch.inference_mode():
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                torch.zeros(1, device=self._device)  # torch warns of an empty graph
            finally:
                graph.capture_end()


_TAKEN_STREAMS: WeakKeyDictionary[GraphPool, Any] = WeakKeyDictionary()


@contextmanager
def _no_collections() -> Iterator[None]:
    """One on the capturing thread could destroy another model's graph, which would break the capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@cache
def _capture_streams(device: torch.device) -> list[Any]:
    """Always tried in one order, since an older torch keeps a workspace for each that has ever been used."""
    stream = torch.get_device_module(device).Stream
    return [stream(device, priority=each) for each in _CAPTURE_PRIORITIES for _ in range(_STREAMS_PER_PRIORITY)]


@cache
def serving_stream(device: torch.device) -> Any:
    """The one on which all of the device's models run."""
    return torch.get_device_module(device).Stream(device, priority=-1)


class CudaGraph:
    """Captures `work`, which reads and adds to values. What it gives holds until any graph of its pool runs again.

    It reads `settled` inputs where they lie, and has a copy of the others.
    """

    def __init__(
        self, work: Callable[[Values], Values], inputs: Values, settled: Collection[int], pool: GraphPool
    ) -> None:
        self._copied = {at for at, each in inputs.items() if isinstance(each, Tensor) and at not in settled}
        self._inputs = {at: each.clone() if at in self._copied else each for at, each in inputs.items()}
        self._graph, self._outputs = pool.capture(lambda: work(dict(self._inputs)))
        self._pool = pool  # whose stream is taken for as long as it lives

    def replay(self, values: Values) -> Values | None:
        """None if the inputs are not like those that it was captured with."""
        for at, own in self._inputs.items():
            given = values[at]
            if at in self._copied and given.shape == own.shape:
                own.copy_(given)
            elif given is not own and (isinstance(own, Tensor) or type(own) not in (int, float, bool) or given != own):
                return None
        self._graph.replay()
        return self._outputs
