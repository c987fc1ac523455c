"""`serrate doctor`: what this host has and lacks, and whether each level gives the right scores on it."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import torch

from serrate import __version__
from serrate.cli.inspection import aligned
from serrate.compiler.diagnosis import Diagnosis, Finding, Verdict
from serrate.compiler.fetching import fetch
from serrate.compiler.load import open_placed
from serrate.core import extension
from serrate.core.host import size, usable_cpus, usable_memory
from serrate.core.settings import BackendName, Settings
from serrate.engine.backends.triton import lookups
from serrate.engine.device import CPU, count_gpus, set_up, why_no_gpu
from serrate.engine.job import explaining
from serrate.engine.opening import Opened
from serrate.repository.steps import job_of
from serrate.serving.telemetry.logs import printable


def examine(archive: Path, settings: Settings) -> str | None:
    """Prints the report, and says what is wrong, if this host can't be trusted with the model."""
    print(aligned(host_facts()), end="\n\n", flush=True)
    job = job_of(archive, settings)
    device = set_up(settings.device, job.settings.threads, settings.import_)
    print(f"Checking {printable(str(archive))} on {device}", end="\n\n", flush=True)
    entry = fetch(job)
    with explaining(archive):
        diagnosis = Diagnosis(opened := open_placed(job, entry, device))
    asked = device != CPU if settings.compile is None else settings.compile
    wanted = settings.backend is BackendName.INDUCTOR or (settings.backend is BackendName.AUTO and asked)
    obstacle = _compile(opened) if wanted else None
    eager = diagnosis.eager_torch()
    levels = list(diagnosis.levels(compiled=wanted and not obstacle))
    levels += [Finding("inductor", detail=f"not compiled: {obstacle}")] * bool(obstacle)
    heading = ("LEVEL", "SCORES", "OFF BY", *(f"{rows:,} ROW{'S' * (rows > 1)}" for rows in diagnosis.sizes), "HOW")
    print(aligned([heading, *(_line(trial, eager, diagnosis.sizes) for trial in (eager, *levels))]), end="\n\n")
    print("Times are for one batch, from host to host, with the speed beside eager torch's.", flush=True)
    return _problem(levels)


def host_facts() -> list[tuple[str, str]]:
    cuda = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    return [
        ("serrate", f"{__version__}, on Python {platform.python_version()}"),
        ("torch", f"{torch.__version__}, {cuda}"),
        ("cpu", f"{usable_cpus()} cores, and {size(usable_memory())} of memory"),
        ("driver", _driver()),
        *_gpus(),
        ("extension", f"missing: {extension.NO_KERNELS}" if extension.NO_KERNELS else "found"),
        ("Triton", f"missing: {why}" if (why := lookups.missing()) else "found"),
        ("C compiler", _program(os.environ.get("CC") or "gcc", "Triton's lookups need it")),
        ("C++ compiler", _program(os.environ.get("CXX") or "g++", "compiled code needs it")),
        ("CUDA toolkit", _toolkit()),
    ]


def _driver() -> str:
    asking = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(asking, capture_output=True, text=True, timeout=30, check=False)
    except FileNotFoundError:
        return "unknown: there is no nvidia-smi" if count_gpus() else "missing: there is no nvidia-smi"
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"unknown: {error}"
    words = (answer.stdout or answer.stderr).strip().partition("\n")[0]
    return f"missing: {words}" if answer.returncode else f"NVIDIA {words}"


def _gpus() -> list[tuple[str, str]]:
    found = map(torch.cuda.get_device_properties, range(count_gpus()))
    described = [f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size(gpu.total_memory)}" for gpu in found]
    return [(f"cuda:{index}", text) for index, text in enumerate(described)] or [("gpu", f"none: {why_no_gpu()}")]


def _program(name: str, need: str) -> str:
    return shutil.which(name) or f"missing: there is no {name}, and {need}"


def _toolkit() -> str:
    from torch.utils.cpp_extension import CUDA_HOME

    if CUDA_HOME and Path(CUDA_HOME, "include", "cuda_runtime.h").is_file():
        return CUDA_HOME
    return "missing: compiled code for a GPU needs its headers, in the folder that CUDA_HOME names"


def _compile(opened: Opened) -> str | None:
    """Why there is no compiled code."""
    if not all(opened.compilable()):
        print("Compiling, which takes about a minute; --no-compile leaves it out", end="\n\n", flush=True)
    try:
        opened.compile()
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    return None


def _line(trial: Finding, eager: Finding, sizes: list[int]) -> tuple[str, ...]:
    def timing(rows: int) -> str:
        if not (seconds := trial.seconds.get(rows)):
            return "-"
        beside = f" ({eager.seconds[rows] / seconds:.1f}x)" if trial is not eager and rows in eager.seconds else ""
        return f"{1e6 * seconds:,.0f} us{beside}"

    difference = f"{trial.difference:.1g}" if trial.verdict in (Verdict.RIGHT, Verdict.WRONG) else "-"
    return trial.name, trial.verdict or "-", difference, *map(timing, sizes), trial.detail


def _problem(levels: list[Finding]) -> str | None:
    """A later level that only raises is none: a server does without it."""
    if wrong := [trial.name for trial in levels if trial.verdict is Verdict.WRONG]:
        return f"wrong scores from: {', '.join(wrong)}"
    if lost := [trial.name for trial in levels if trial.verdict is Verdict.LOST]:
        return f"the device faulted under {lost[0]}, and later levels were not tried"
    return f"the model can't run here: {levels[0].detail}" if levels[0].verdict is Verdict.FAILED else None
