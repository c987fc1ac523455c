"""`serrate doctor`: what this host has and lacks, and whether each level gives the right scores on it."""

import os
import platform
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from serrate import __version__
from serrate.cli.inspection import aligned
from serrate.compiler.baseline import eager_seconds
from serrate.compiler.fetching import fetch
from serrate.compiler.load import open_placed
from serrate.core import extension
from serrate.core.host import size, usable_cpus, usable_memory
from serrate.core.rows import Rows
from serrate.core.settings import BackendName, Settings
from serrate.engine.backends.triton import lookups
from serrate.engine.device import CPU, count_gpus, set_up, why_no_gpu
from serrate.engine.job import explaining
from serrate.engine.opening import Opened
from serrate.engine.verifier import Choice, Finding, Verdict, Verifier, cause_of, race
from serrate.errors import DeviceLost
from serrate.graph.interpreter import interpret
from serrate.repository.steps import job_of
from serrate.serving.telemetry.logs import printable

_SIZES = (1, 256, 4096)


class _Line(NamedTuple):
    name: str
    detail: str
    finding: Finding | None = None
    """None where it was only timed, or is the same as an earlier level."""
    seconds: Sequence[float] = ()
    """For each of the timed batches."""


def examine(archive: Path, settings: Settings) -> str | None:
    """Prints the report, and says what is wrong, if this host can't be trusted with the model."""
    print(aligned(host_facts()), end="\n\n", flush=True)
    job = job_of(archive, settings)
    device = set_up(settings.device, job.settings.threads, settings.import_)
    print(f"Checking {printable(str(archive))} on {device}", end="\n\n", flush=True)
    entry = fetch(job)
    with explaining(archive):
        opened = open_placed(job, entry, device)
    asked = device != CPU if settings.compile is None else settings.compile
    wanted = settings.backend is BackendName.INDUCTOR or (settings.backend is BackendName.AUTO and asked)
    obstacle = _compile(opened) if wanted else None
    verifier = opened.verifier(opened.recipes(compiled=wanted and not obstacle), reference=interpret)
    batches = [check.rows for size in verifier.sizes(0, _SIZES) for check in verifier.batches(0, size)[:1]]
    eager, levels = _eager_torch(job.archive, verifier, batches), list(_levels(verifier, batches))
    levels += [_Line("inductor", f"not compiled: {obstacle}")] * bool(obstacle)
    heading = ("LEVEL", "SCORES", "OFF BY", *(f"{len(rows):,} ROW{'S' * (len(rows) > 1)}" for rows in batches), "HOW")
    print(aligned([heading, *(_cells(line, eager, len(batches)) for line in (eager, *levels))]), end="\n\n")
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
        return cause_of(error)
    return None


def _eager_torch(archive: Path, verifier: Verifier, batches: list[Rows]) -> _Line:
    try:
        seconds = eager_seconds(archive, verifier.router.device, batches, verifier.clock)
    except Exception as error:
        return _Line("eager torch", cause_of(error))
    return _Line("eager torch", "the graph as it was exported", seconds=seconds)


def _levels(verifier: Verifier, batches: list[Rows]) -> Iterator[_Line]:
    """The first is the one that a server needs."""

    def seconds(name: str, rows: Rows) -> float:
        return verifier.time(Choice(0, name), rows).host_to_host

    router, seen = verifier.router, dict[object, str]()
    for name in router.recipes:
        try:
            methods = tuple(router.route(number, name).methods for number in range(len(router.programs)))
            if (same := seen.setdefault(methods, name)) != name:
                yield _Line(name, "; ".join(filter(None, [f"the same as {same}", router.refusals.get(name)])))
            elif (finding := verifier.examine(name, _SIZES)).cause:
                yield _Line(name, finding.cause, finding)
            else:
                times = [race({name: partial(seconds, name)}, [rows], verifier.clock)[name] for rows in batches]
                yield _Line(name, ", then ".join(map(str, methods[0])), finding, times)
        except DeviceLost as error:
            yield _Line(name, cause_of(error), Finding(Verdict.LOST))
            return
        except Exception as error:
            yield _Line(name, cause_of(error), Finding(Verdict.FAILED))


def _cells(line: _Line, eager: _Line, count: int) -> tuple[str, ...]:
    def timing(at: int) -> str:
        beside = f" ({eager.seconds[at] / line.seconds[at]:.1f}x)" if line is not eager and eager.seconds else ""
        return f"{1e6 * line.seconds[at]:,.0f} us{beside}"

    verdict, _, difference = line.finding or ("-", "", 0)
    off_by = f"{difference:.1g}" if verdict in (Verdict.RIGHT, Verdict.WRONG) else "-"
    return line.name, verdict, off_by, *(timing(at) if line.seconds else "-" for at in range(count)), line.detail


def _problem(levels: list[_Line]) -> str | None:
    """A later level that only raises is none: a server does without it."""

    def named(verdict: Verdict) -> list[str]:
        return [line.name for line in levels if line.finding and line.finding.verdict is verdict]

    if wrong := named(Verdict.WRONG):
        return f"wrong scores from: {', '.join(wrong)}"
    if lost := named(Verdict.LOST):
        return f"the device faulted under {lost[0]}, and later levels were not tried"
    return f"the model can't run here: {levels[0].detail}" if levels[0].name in named(Verdict.FAILED) else None
