"""The runtimes that score the peers' ONNX files, in float32."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.tensors import Tensors

Runtime = Callable[[Tensors], np.ndarray]


def onnx_runtime(path: Path, threads: int = 1) -> Runtime:
    import onnxruntime

    with path.with_suffix(".onnx.data").open("rb") as weights:  # it maps them, so short runs would time the disk
        while weights.read(1 << 20):
            pass
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(["output"], feeds)[0]


def openvino(path: Path) -> Runtime:
    """Left alone, it would choose bfloat16 where the processor has it."""
    from openvino import Core

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    request = Core().compile_model(path, "CPU", settings | {"PERFORMANCE_HINT": "LATENCY"}).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True)[0]
