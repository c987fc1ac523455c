"""What the Dockerfile gives Triton and AOTInductor at run time. No test builds the CUDA image."""

import re
import shlex
from pathlib import Path

DOCKERFILE = (Path(__file__).resolve().parents[2] / "docker/Dockerfile").read_text()


def words_of(instruction):
    """Of every such instruction in the stages that the CUDA image descends from."""
    stages, lines = {}, []
    for line in DOCKERFILE.replace("\\\n", "").replace("${DEVICE}", "cuda").splitlines():
        if start := re.fullmatch(r"FROM (\S+)(?: AS (\w+))?", line):
            lines = stages[start[2]] = [*stages.get(start[1], [])]
        lines.append(line)
    return [word for line in lines if line.startswith(f"{instruction} ") for word in shlex.split(line)[1:]]


def test_it_keeps_a_compiler_and_pythons_headers():
    assert {"g++", "python3-dev"} <= set(words_of("RUN"))


def test_it_finds_gkes_driver_and_caches_kernels_on_the_volume():
    environment = dict(word.split("=", 1) for word in words_of("ENV"))
    assert environment["LD_LIBRARY_PATH"] == environment["LIBRARY_PATH"] == "/usr/local/nvidia/lib64"
    assert str(Path(environment["TRITON_CACHE_DIR"]).parent) in words_of("VOLUME")
