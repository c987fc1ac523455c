"""Says which nodes ONNX Runtime takes, and makes a session of a stage."""

import hashlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnxruntime
from torch import fx

from serrate.core.host import processor
from serrate.core.settings import Precision
from serrate.engine.backends import Kernel, Unsupported
from serrate.engine.backends.onnx import moves, pointwise, products, reductions  # noqa: F401 (they fill the table)
from serrate.engine.backends.onnx.graph import DTYPES, OnnxGraph
from serrate.engine.backends.onnx.rules import translate
from serrate.engine.precision import is_worth_reducing
from serrate.engine.stage import Stage, is_fixed
from serrate.graph.nodes import WEIGHT, aten, operator_of, value
from serrate.graph.private import writes_in_place

Cache = Callable[[str, Callable[[], bytes]], bytes]
"""Gives what is kept under a name, or else makes and keeps it."""

_MOST_NUMBERS = 1 << 24  # in a weight, since each session holds a copy; a larger one is a table
_MOST_BYTES = 1 << 29  # of a stage's weights
_ON_SIZES = (operator.add, operator.sub, operator.mul, operator.floordiv)
_ONLY_FATAL = 4  # a failure is raised, so it need not be logged too

# Importing serrate sets ORT_DISABLE_TELEMETRY. This is for a program that imported ONNX Runtime before that.
onnxruntime.disable_telemetry_events()


class OnnxBackend:
    """Its `precision` is `fp32` or `int8`."""

    name = "onnx"

    def __init__(self, cache: Cache, threads: int, precision: Precision = Precision.FP32) -> None:
        self._cache, self._precision = cache, precision
        self._kernels: dict[tuple[fx.Node, ...], Kernel] = {}
        self._options = options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.log_severity_level = _ONLY_FATAL
        options.enable_mem_pattern = False  # it would keep one for each size of batch
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")

    def refusal(self, node: fx.Node) -> str | None:
        parts = [user for user in node.users if user.target is operator.getitem]
        for each in (*node.all_input_nodes, *(parts or [node])):
            known = value(each)
            if not (is_fixed(each) if known.dtype else _is_size(each)):
                return f"{operator_of(node)} reads lists, or lets rows see each other"
            if known.dtype and (known.dtype not in DTYPES or 0 in known.shape):
                return f"{operator_of(node)} works on {known.dtype} of shape {known.shape}"
            if WEIGHT in each.meta and math.prod(known.shape) > _MOST_NUMBERS:
                return f"{operator_of(node)} reads a weight that is too large to copy"
        try:
            translate(OnnxGraph({}, self._precision, dry=True), node)
        except Unsupported as reason:
            return str(reason)
        return None

    def compile(self, stage: Stage) -> Kernel:
        if stage.nodes not in self._kernels:
            facts = sorted(stage.program.shared), stage.nodes, stage.outputs, self._precision, processor()
            name = f"onnx-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"
            model = self._cache(name, lambda: self._converted(stage))
            try:
                session = onnxruntime.InferenceSession(
                    model, self._options, ["CPUExecutionProvider"], enable_fallback=0
                )
            except Exception as error:  # its exceptions have no base of their own
                raise Unsupported(f"ONNX Runtime refused a stage: {error!s:.200}") from None
            reduced = any(is_worth_reducing(node, self._precision) for node in stage.nodes)
            precision = self._precision if reduced else Precision.FP32
            self._kernels[stage.nodes] = Kernel(_runner(session, stage), numpy=True, precision=precision)
        return self._kernels[stage.nodes]

    def _converted(self, stage: Stage) -> bytes:
        if sum(weight.nbytes for weight in stage.weights.values()) > _MOST_BYTES:
            raise Unsupported("a stage's weights are too large to copy")
        if any(writes_in_place(node.target) for node in stage.program.graph.nodes):
            raise Unsupported("the model writes to a tensor in place")
        if not stage.outputs:
            raise Unsupported("it has a stage with no result")
        graph = OnnxGraph(stage.weights, self._precision)
        for node in stage.nodes:
            translate(graph, node)
        return graph.serialised(stage.inputs, stage.outputs)


def _is_size(node: fx.Node) -> bool:
    if node.target in _ON_SIZES:
        return all(_is_size(each) if isinstance(each, fx.Node) else type(each) is int for each in node.args)
    return node.target is aten.sym_size.int


def _runner(session: Any, stage: Stage) -> Callable[..., Sequence[Any]]:
    places = {node.name: at for at, node in enumerate(stage.inputs)}
    inputs = [(each.name, places[each.name]) for each in session.get_inputs()]
    outputs = [each.name for each in session.get_outputs()]

    def run(*given: Any) -> Sequence[Any]:
        try:
            results: Sequence[Any] = session.run(outputs, {name: given[at] for name, at in inputs})
        except Exception as error:
            out_of_memory = "Failed to allocate" in str(error) or "bad_alloc" in str(error)
            raise (MemoryError if out_of_memory else RuntimeError)(str(error)) from None
        return results

    def run_with_sizes(*given: Any) -> Sequence[Any]:
        results = zip(stage.outputs, run(*map(np.asarray, given)), strict=True)
        return [result if value(node).dtype else int(result) for node, result in results]

    return run if all(value(node).dtype for node in (*stage.inputs, *stage.outputs)) else run_with_sizes
