"""The parent's handle on a child process, and the idle children that wait for a job."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from serrate.core.host import child_environment, size
from serrate.core.subprocess.main import LENGTH, PROGRESS
from serrate.errors import LoadError

Progress = Callable[[int, int], None]

_POLL_SECONDS = 0.05


class Subprocess:
    """A process that runs one job at a time. It leads a process group of its own, in this process's session."""

    def __init__(self, niceness: int) -> None:
        self.niceness = niceness
        self._seconds, self._deadline, self._memory = 0.0, 0.0, 0
        try:
            with ExitStack() as ours, ExitStack() as theirs:
                self._channel, channel = socket.socketpair()
                ours.enter_context(self._channel).settimeout(_POLL_SECONDS)
                theirs.enter_context(channel).setblocking(True)
                lifeline, held = os.pipe()  # carries nothing: the child's group is killed when `held` closes
                ours.callback(os.close, held)
                theirs.callback(os.close, lifeline)
                ends = (channel.fileno(), lifeline)
                command = [sys.executable, "-P", "-m", "serrate.core.subprocess.main", *map(str, (*ends, niceness))]
                # These arguments allow vfork. A `preexec_fn` would copy the server's page tables under the GIL.
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=ends, process_group=0, env=child_environment()
                )
                self._descriptors = ours.pop_all()
        except OSError as error:
            raise LoadError(f"can't start a process to prepare the model: {error}") from None

    def ask(self, request: bytes, seconds: float, memory: int, progress: Progress | None = None) -> tuple[str, Any]:
        """Send a request and wait for its reply. Raises `LoadError` if the child dies or passes a limit."""
        self._seconds, self._deadline, self._memory = seconds, time.monotonic() + seconds, memory
        self._transfer(self._channel.send, request)
        while True:
            data = self._read(*LENGTH.unpack(self._read(LENGTH.size)))
            try:
                kind, value = pickle.loads(data)
            except Exception as error:
                raise LoadError(f"can't read the result of preparing: {type(error).__name__}: {error}") from None
            if kind != PROGRESS:
                return kind, value
            if progress:
                progress(*value)

    def end(self) -> None:
        """Kill the whole group, and reap the child."""
        if self._process.returncode is None:  # once it is reaped, its id may be another's
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._descriptors.close()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:  # it is stuck in the kernel, as on a dead network mount
            threading.Thread(target=self._process.wait, name="serrate-reap", daemon=True).start()

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        self._transfer(self._channel.recv_into, data)
        return data

    def _transfer(self, move: Callable[[memoryview], int], data: bytes | bytearray) -> None:
        """Send or receive all of `data`, while enforcing the limits."""
        rest = memoryview(data)
        while rest:
            moved = 0
            with suppress(TimeoutError, ConnectionError):
                moved = move(rest)
            rest = rest[moved:]
            if not moved:
                self._check_alive()
                time.sleep(_POLL_SECONDS / 5)  # a closed channel does not block
            self._check_limits()

    def _check_alive(self) -> None:
        with suppress(ChildProcessError):  # SIGCHLD is ignored, so it is gone already
            if not os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                return
        self.end()
        status = self._process.returncode
        if status >= 0:
            raise LoadError(f"the process that prepares the model ended with status {status}")
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        hint = ", perhaps because memory ran out" if status == -signal.SIGKILL else ""
        raise LoadError(f"the process that prepares the model was killed by {name}{hint}")

    def _check_limits(self) -> None:
        if time.monotonic() > self._deadline:
            raise LoadError(f"preparing took more than {self._seconds:g} s; raise --prepare-seconds to allow longer")
        if _anonymous_bytes(self._process.pid) > self._memory:
            raise LoadError(f"preparing took more than {size(self._memory)} of memory; raise --prepare-bytes for more")


def _anonymous_bytes(pid: int) -> int:
    """A process's resident memory, less mapped files, which the kernel can take back."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_bytes().partition(b"\nRssAnon:")[2].split()[0]) * 1024
    return 0


# An idle child belongs to whoever takes it out of here. It never leaves unasked, so no job can race with its exit.
_idle: dict[Subprocess, threading.Timer] = {}
_lock = threading.Lock()


def keep_idle(child: Subprocess, seconds: float) -> None:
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


def take_idle(niceness: int | None = None) -> Subprocess | None:
    """An idle child of that niceness, or of any."""
    with _lock:
        child = next((child for child in _idle if niceness in (None, child.niceness)), None)
        if child:
            _idle.pop(child).cancel()
        return child
