"""serrate measured beside other servers, under stress, and with no HTTP: `python -m benchmarks --help`. Linux only."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it once, as it is imported
