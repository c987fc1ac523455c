import os
import subprocess
import sys
from pathlib import Path


def test_importing_the_benchmarks_turns_off_onnx_runtimes_telemetry():
    code = "import os, benchmarks; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    variables = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables, cwd=Path(__file__).parents[2]) == b"1\n"
