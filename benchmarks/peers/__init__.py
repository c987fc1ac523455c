"""The other servers, each around ONNX Runtime. A module runs one on loopback, as these variables say."""

import os
from pathlib import Path

import msgspec

from benchmarks.stored import Stored
from benchmarks.workloads import Shape

MODEL = Stored(msgspec.json.decode(os.environ["BENCHMARK_SHAPE"], type=Shape), Path(os.environ["BENCHMARK_FOLDER"]))
SERVED = os.environ["BENCHMARK_SERVED"]
"""Which of the feed's models is asked, if any."""
PORT = int(os.environ["BENCHMARK_PORT"])
WORKERS = int(os.environ["BENCHMARK_WORKERS"])
THREADS = int(os.environ["BENCHMARK_THREADS"])
BATCH = int(os.environ["BENCHMARK_BATCH"])
"""The most requests in a batch."""
WAIT_MS = float(os.environ["BENCHMARK_WAIT_MS"])
