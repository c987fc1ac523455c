"""The real Triton, from the PyTriton package, with its dynamic batcher. It listens for HTTP on loopback only."""

import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

from benchmarks.flattening import parse
from benchmarks.peers import BATCH, MODEL, PORT, WAIT_MS, WORKERS
from benchmarks.tensors import Layout
from benchmarks.workloads import workloads_of

PACKAGES = Path(sys.prefix, "pytriton")
"""Apart from the others, with NumPy 1: under NumPy 2 every output has the wrong size."""
TRITON = PACKAGES / "pytriton" / "tritonserver"


def configuration() -> str:
    body = MODEL.bodies(workloads_of(MODEL.shape.name)[0])[0]
    lines = [f'backend: "python" max_batch_size: {BATCH}', f"instance_group {{ count: {WORKERS} kind: KIND_CPU }}"]
    if BATCH > 1:
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {round(1000 * WAIT_MS)} }}")
    for name, array in Layout(MODEL.shape).stack([parse(body)]).items():
        kind = "TYPE_FP32" if array.dtype.kind == "f" else "TYPE_INT64"
        lines.append(f'input {{ name: "{name}" data_type: {kind} dims: {[-1] * array.ndim} allow_ragged_batch: true }}')
    return "\n".join([*lines, 'output { name: "output" data_type: TYPE_FP32 dims: [-1] }'])


def python_environment() -> Path:
    """This one's packages, behind NumPy 1. The back end ignores PYTHONPATH, and takes the first `python3` on PATH."""
    venv.create(folder := Path.home() / "venv", symlinks=True)
    next(folder.glob("lib/*/site-packages")).joinpath("benchmark.pth").write_text("\n".join([str(PACKAGES), *sys.path]))
    return folder


if __name__ == "__main__":
    backend, model = Path.home() / "backends" / "python", Path.home() / "models" / "model"
    shutil.copytree(TRITON / "backends" / "python", backend)
    shutil.copy(
        TRITON / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub", backend
    )
    (model / "1").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("triton_model.py"), model / "1" / "model.py")
    (model / "config.pbtxt").write_text(configuration())
    os.environ.update(
        PATH=f"{python_environment() / 'bin'}:{os.environ['PATH']}",
        LD_LIBRARY_PATH=f"{sysconfig.get_config_var('LIBDIR')}:{PACKAGES / 'nvidia_pytriton.libs'}",
    )
    flags = [f"--model-repository={model.parent}", f"--backend-directory={backend.parent}"]
    flags += ["--http-address=127.0.0.1", f"--http-port={PORT}", "--allow-grpc=false", "--allow-metrics=false"]
    flags += [f"--http-thread-count={len(os.sched_getaffinity(0))}"]
    flags += [f"--backend-config=python,shm-region-prefix-name={Path.home().name}"]
    os.execv(TRITON / "bin" / "tritonserver", ["tritonserver", *flags])
