"""Runs a function in a child process, with limits on its time and memory.

Importing torch takes seconds, so a child is forked where a fork server has done that already. One that ends a job well
lingers, and takes the next job of its niceness.
"""

import atexit
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from serrate.core.host import size
from serrate.core.processes import job_main
from serrate.core.processes.channel import frame, read_frame
from serrate.core.processes.child import ChildProcess, describe_exit
from serrate.core.processes.fork_server import ForkServer
from serrate.core.processes.job_main import DONE, PREPARING, PROGRESS, RAISED, Progress
from serrate.errors import LoadError, SerrateError

log = logging.getLogger(__name__)

LINGER_SECONDS = 2.0
PRELOAD_SECONDS = 300.0
"""The limit on a child's imports, unless the job's own limit is longer."""
_POLL_SECONDS = 0.05

fork_server: ForkServer | None = None
"""Set by a process that has one. Its module must call `job_main.main` in a child called `PREPARING`."""


class Killed(LoadError):
    """The child crashed, or passed a limit."""


class Cancelled(SerrateError):
    """Nobody wants the result any more."""


class _Limits(NamedTuple):
    seconds: float
    memory: int
    cancelled: threading.Event | None


def run_in_subprocess(
    function: str,
    *arguments: object,
    seconds: float,
    memory: int,
    progress: Progress | None = None,
    niceness: int = 0,
    preload: Sequence[str] = (),
    cancelled: threading.Event | None = None,
    linger: float | None = None,
) -> Any:
    """Call "module:name" in a child, with the arguments and a keyword `progress`, and return its result.

    Its `SerrateError` or `OSError` is raised here. A crash or a limit gives `Killed`, and any other exception a
    `LoadError`. `seconds` starts once `preload` is imported. The child may have run earlier jobs, and it keeps the
    environment and the working directory that it started with.
    """
    request = frame(["call", function, arguments])
    child = _ready_child(niceness, preload, _Limits(max(seconds, PRELOAD_SECONDS), memory, cancelled))
    reusable = False
    try:
        kind, value = child.ask(request, _Limits(seconds, memory, cancelled), progress)
        reusable = kind == DONE or isinstance(value, SerrateError)
    finally:
        _keep_idle(child, linger or LINGER_SECONDS) if reusable else child.end()
    if kind != DONE:
        raise _error(kind, value)
    return value


@atexit.register
def dismiss() -> None:
    """End the idle children now."""
    while child := _take_idle():
        child.end()


class _JobProcess:
    """A child that runs one job at a time."""

    def __init__(self, niceness: int, preloads: bool) -> None:
        self.niceness = niceness
        try:
            self._process = _launch(preloads)
        except OSError as error:
            raise LoadError(f"can't start a process to prepare the model: {error}") from None
        (self._channel,) = self._process.sockets
        self._channel.settimeout(_POLL_SECONDS)

    def ask(self, request: bytes, limits: _Limits, progress: Progress | None = None) -> tuple[str, Any]:
        """Send a request and wait for its reply."""
        self._limits, self._deadline = limits, time.monotonic() + limits.seconds
        self._transfer(self._channel.send, request)
        while True:
            try:
                kind, value = read_frame(self._read)
            except SerrateError:
                raise
            except Exception as error:
                raise LoadError(f"can't read the result of preparing: {type(error).__name__}: {error}") from None
            if kind != PROGRESS:
                return kind, value
            if progress:
                progress(*value)

    def end(self) -> int:
        self._channel.close()
        return self._process.end()

    def _read(self, count: int) -> bytearray:
        self._transfer(self._channel.recv_into, data := bytearray(count))
        return data

    def _transfer(self, move: Callable[[memoryview], int], data: bytes | bytearray) -> None:
        """Send or receive all of `data`, while enforcing the limits."""
        rest, (seconds, memory, cancelled) = memoryview(data), self._limits
        while rest:
            moved = 0
            with suppress(TimeoutError, ConnectionError):
                moved = move(rest)
            rest = rest[moved:]
            if not moved:
                if self._process.has_exited():
                    raise Killed(f"the process that prepares the model {describe_exit(self.end())}")
                time.sleep(_POLL_SECONDS / 5)  # a closed channel does not block
            if cancelled and cancelled.is_set():
                raise Cancelled
            if time.monotonic() > self._deadline:
                raise Killed(f"preparing took more than {seconds:g} s; raise --prepare-seconds to allow longer")
            if _anonymous_bytes(self._process.pid) > memory:
                raise Killed(f"preparing took more than {size(memory)} of memory; raise --prepare-bytes for more")


def _launch(preloads: bool) -> ChildProcess:
    """A job never starts the fork server, which would pass this thread's niceness on to the workers."""
    if preloads and fork_server:
        with suppress(OSError):
            return ChildProcess(partial(fork_server.fork, may_start=False), PREPARING)
    return ChildProcess(job_main.__name__, PREPARING)


def _anonymous_bytes(pid: int) -> int:
    """A process's resident memory, less mapped files, which the kernel can take back."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_bytes().partition(b"\nRssAnon:")[2].split()[0]) * 1024
    return 0


def _ready_child(niceness: int, preload: Sequence[str], limits: _Limits) -> _JobProcess:
    """A child that has imported `preload`: an idle one if it is still sound, or else a new one."""

    def ready(child: _JobProcess) -> _JobProcess:
        try:
            kind, value = child.ask(frame(["give_way", niceness, tuple(preload)]), limits)
            if kind != DONE:
                raise _error(kind, value)
        except BaseException:
            child.end()
            raise
        return child

    if idle := _take_idle(niceness):
        with suppress(LoadError, OSError):
            return ready(idle)
    return ready(_JobProcess(niceness, bool(preload)))


def _error(kind: str, value: Any) -> Exception:
    if kind == RAISED:
        assert isinstance(value, Exception)
        return value
    summary, trace = value
    log.debug("preparing failed:\n%s", trace)
    return LoadError(f"preparing failed: {summary}")


# An idle child belongs to whoever takes it out of here. It never leaves unasked, so no job can race with its exit.
_idle: dict[_JobProcess, threading.Timer] = {}
_lock = threading.Lock()


def _keep_idle(child: _JobProcess, seconds: float) -> None:
    """Offer a child to the next job, and end it if none comes in time."""

    def expire() -> None:
        with _lock:
            if _idle.get(child) is not timer:
                return
            del _idle[child]
        child.end()

    timer = threading.Timer(seconds, expire)
    timer.name, timer.daemon = "serrate-idle-child", True
    with _lock:
        _idle[child] = timer
        timer.start()


def _take_idle(niceness: int | None = None) -> _JobProcess | None:
    """An idle child of that niceness, or of any."""
    with _lock:
        child = next((child for child in _idle if niceness in (None, child.niceness)), None)
        if child:
            _idle.pop(child).cancel()
        return child
