"""Starts a child process: `python -m MODULE NAME LIFELINE SOCKETS`. No child outlives its parent."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from serrate.core.host import child_environment


class Launched(Protocol):
    pid: int
    returncode: int | None

    def wait(self, timeout: float | None = None) -> int: ...


Launcher = Callable[[str, list[int]], Launched]
"""Starts a child of this process, with that name, that has the descriptors: its lifeline, and then its sockets."""


class ChildProcess:
    """The parent's handle. The child leads a process group of its own, so a terminal's Ctrl-C does not reach it.

    It stays in the parent's session, because Linux shares the cores equally among sessions, whatever their niceness.
    """

    def __init__(self, source: str | Launcher, name: str, sockets: int = 1) -> None:
        """`source` is the module to run in a new interpreter, or another way to start it. Raises `OSError`."""
        launch: Launcher = partial(_run_module, source) if isinstance(source, str) else source
        with ExitStack() as ours, ExitStack() as theirs:
            pairs = [socket.socketpair() for _ in range(sockets)]
            self.sockets = [ours.enter_context(mine) for mine, _ in pairs]
            """The caller closes them."""
            ends = [theirs.enter_context(other).fileno() for _, other in pairs]
            lifeline, held = os.pipe()  # carries nothing: the child's group is killed when `held` closes
            theirs.callback(os.close, lifeline)
            self._lifeline = ours.enter_context(os.fdopen(held, "wb"))
            self._process = launch(name, [lifeline, *ends])
            ours.pop_all()
        self.pid = self._process.pid

    def has_exited(self) -> bool:
        with suppress(ChildProcessError):  # SIGCHLD is ignored, so it is gone already
            return bool(os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
        return True

    def wait(self) -> int:
        """Blocks until it exits by itself, and returns as `end` does."""
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        return self.end()

    def kill(self) -> None:
        if self._process.returncode is None:  # once it is reaped, its id may be another's
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)

    def end(self) -> int:
        """Kills the whole group, and returns the child's exit status, which is negative for a signal."""
        self.kill()
        self._lifeline.close()
        try:
            return self._process.wait(5)
        except subprocess.TimeoutExpired:  # it is stuck in the kernel, as on a dead network mount
            threading.Thread(target=self._process.wait, name="serrate-reap", daemon=True).start()
            return -signal.SIGKILL


def _run_module(module: str, name: str, descriptors: list[int]) -> Launched:
    command = [sys.executable, "-P", "-m", module, *arguments_for(name, descriptors)]
    # These arguments allow vfork. A `preexec_fn` would copy the server's page tables under the GIL.
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, pass_fds=descriptors, process_group=0, env=child_environment()
    )


def arguments_for(name: str, descriptors: list[int]) -> list[str]:
    """What `join_parent` reads."""
    lifeline, *ends = map(str, descriptors)
    return [name, lifeline, ",".join(ends)]


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"ended with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"was killed by {name}" + ", perhaps because memory ran out" * (status == -signal.SIGKILL)


def join_parent() -> list[socket.socket]:
    """A child's first call. Returns its ends of the sockets."""
    lifeline, ends = int(sys.argv[2]), list(map(int, sys.argv[3].split(",")))
    for descriptor in (lifeline, *ends):
        os.set_inheritable(descriptor, False)
    # The kernel does the killing. A watching thread would need the GIL, and PR_SET_PDEATHSIG spares the group.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(lifeline, 1)
        sys.exit(1)  # the parent has gone already
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # to a terminal this is a background job, which printing may stop
    with suppress(OSError):  # for `top` and `ps`, since forked children all have one command line
        Path("/proc/self/comm").write_text(sys.argv[1])
    return [socket.socket(fileno=descriptor) for descriptor in ends]
