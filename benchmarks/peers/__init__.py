"""The other servers. Each module runs one on loopback, as these variables say; their workers inherit them."""

import os
from pathlib import Path

FOLDER = Path(os.environ["BENCHMARK_FOLDER"])
PORT = int(os.environ["BENCHMARK_PORT"])
WORKERS = int(os.environ["BENCHMARK_WORKERS"])
ENGINE = os.environ["BENCHMARK_ENGINE"]
BATCH = int(os.environ["BENCHMARK_BATCH"])
"""The most requests in a batch."""
