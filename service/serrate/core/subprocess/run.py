"""Runs a function in a process of its own, with limits on its time and memory.

Importing torch takes seconds, so a child that ends a job well lingers, and takes the next job of its niceness.
"""

import atexit
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from serrate.core.subprocess.main import DONE, RAISED, framed
from serrate.core.subprocess.pool import Progress, Subprocess, keep_idle, take_idle
from serrate.errors import LoadError, SerrateError

log = logging.getLogger(__name__)

LINGER_SECONDS = 2.0
PRELOAD_SECONDS = 300.0
"""The limit on a child's imports, unless the job's own limit is longer."""


def run_in_subprocess(
    function: str,
    *arguments: object,
    seconds: float,
    memory: int,
    progress: Progress | None = None,
    niceness: int = 0,
    preload: Sequence[str] = (),
) -> Any:
    """Call "module:name" in a child, with the arguments and a keyword `progress`, and return its result.

    Its `SerrateError` or `OSError` is raised here. Any other exception, a crash or a limit gives a `LoadError`.
    `seconds` starts once `preload` is imported. The child may have run earlier jobs, and it keeps the environment
    and the working directory that it started with.
    """
    call = framed((function, arguments))
    child = _ready_child(niceness, preload, max(seconds, PRELOAD_SECONDS), memory)
    reusable = False
    try:
        kind, value = child.ask(call, seconds, memory, progress)
        reusable = kind == DONE or isinstance(value, SerrateError)
    finally:
        if reusable:
            keep_idle(child, LINGER_SECONDS)
        else:
            child.end()
    if kind != DONE:
        raise _error(kind, value)
    return value


@atexit.register
def dismiss() -> None:
    """End the idle children now."""
    while child := take_idle():
        child.end()


def _ready_child(niceness: int, preload: Sequence[str], seconds: float, memory: int) -> Subprocess:
    """A child that has imported `preload`: an idle one if it is still sound, or else a new one."""

    def ready(child: Subprocess) -> Subprocess:
        try:
            kind, value = child.ask(framed(tuple(preload)), seconds, memory)
            if kind != DONE:
                raise _error(kind, value)
        except BaseException:
            child.end()
            raise
        return child

    if idle := take_idle(niceness):
        with suppress(SerrateError, OSError):
            return ready(idle)
    return ready(Subprocess(niceness))


def _error(kind: str, value: Any) -> Exception:
    if kind == RAISED:
        assert isinstance(value, Exception)
        return value
    summary, trace = value
    log.debug("preparing failed:\n%s", trace)
    return LoadError(f"preparing failed: {summary}")
