import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "gpu/test_real_device.py",
        "gpu/test_cuda_rules.py",
        "repository/items/test_deltas.py::test_deltas_reach_a_gpu",
        "engine/retrieval/test_exactness.py::test_it_is_so_on_a_gpu",
    ],
)
def test_the_tests_of_a_real_device_pass_on_the_stand_in(name):
    """In a process of their own, since the stand-in can't be unregistered."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.gpu.stand_in", f"tests/{name}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout.splitlines()[-1]
