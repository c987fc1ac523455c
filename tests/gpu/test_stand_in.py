import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_stand_in_keeps_cudas_rules():
    words = [sys.executable, "-m", "tests.gpu.stand_in.self_check"]
    done = subprocess.run(words, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False)
    assert done.returncode == 0, done.stderr
