"""Each of these has a process of its own, since the stand-in can't be unregistered."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run(module, *arguments):
    words = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(words, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_stand_in_keeps_cudas_rules():
    run("tests.gpu.stand_in.self_check")


def test_every_test_that_is_marked_for_a_gpu_passes_on_the_stand_in(tmp_path):
    report = run("pytest", "-m", "gpu", "--stand-in", "-q", "--tb=short", f"--basetemp={tmp_path}")
    skipped = [line for line in report.splitlines() if line.startswith("SKIPPED")]
    assert all("../shared/" in line for line in skipped), report  # which is a failure in CI
