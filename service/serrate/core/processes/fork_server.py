"""Forks children from one process that has made their imports, so that they share its pages and start at once.

The fork server forks twice, and its parent adopts the orphan. So a forked child is a child like any other: the kernel
gives its exit status, even after the fork server has died. With `multiprocessing`'s fork server, that status is lost.
"""

import ctypes
import gc
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from serrate.core.host import trim_heap
from serrate.core.processes.child import ChildProcess, arguments_for, join_parent

FORK_SERVER = "fork-server"
IMPORT_SECONDS, FORK_SECONDS = 300.0, 5.0
_PR_SET_CHILD_SUBREAPER = 36
_MESSAGE_BYTES, _MOST_DESCRIPTORS = 256, 8


class ForkServer:
    """The parent's handle. The process is `module`, started when first needed, and anew if it has died since."""

    def __init__(self, module: str) -> None:
        self._module, self._lock = module, threading.Lock()
        self._process: ChildProcess | None = None
        self._is_closed = False

    @property
    def pid(self) -> int | None:
        return process.pid if (process := self._process) else None

    def fork(self, name: str, descriptors: list[int], may_start: bool = True) -> "_Adopted":
        """A `Launcher`. It blocks while a new fork server imports. Raises `OSError`."""
        with self._lock, _adopting_orphans():
            if self._process and self._process.has_exited():
                self._end()
            if not (self._process or may_start):
                raise ConnectionError("no fork server is running")
            seconds = FORK_SECONDS if self._process else IMPORT_SECONDS
            self._process = self._process or ChildProcess(self._module, FORK_SERVER)
            (channel,) = self._process.sockets
            try:
                if self._is_closed:
                    raise ConnectionError("the fork server is closed")
                channel.settimeout(seconds)
                socket.send_fds(channel, [name.encode()], descriptors)
                if not (pid := channel.recv(_MESSAGE_BYTES)):
                    raise ConnectionError("the fork server ended")
            except OSError:
                self._end()
                raise
            return _Adopted(int(pid))

    def close(self) -> None:
        """A `fork` that is waiting fails, and so does any later one. The children live on."""
        self._is_closed = True
        if process := self._process:
            process.kill()
        with self._lock:
            self._end()

    def _end(self) -> None:
        if process := self._process:
            self._process = None
            process.sockets[0].close()
            process.end()


class _Adopted:
    """A child that `subprocess` did not start, with the part of `Popen` that `ChildProcess` uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        start = time.monotonic()
        while self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # SIGCHLD is ignored, so the status is lost
                pid, status = self.pid, 0
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
            elif timeout is not None and time.monotonic() > start + timeout:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            else:
                time.sleep(0.01)
        return self.returncode


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Only for a while, since nothing here would reap the orphans of other children."""
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)):
        raise OSError(ctypes.get_errno(), "can't adopt a forked process")
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


def serve_forks(preload: Callable[[], None]) -> None:
    """The fork server's entry point. It returns only in each child, which then calls `join_parent` as any child does.

    `preload` must start no thread, and use neither CUDA nor torch's thread pool: none of them survives a fork.
    """
    (channel,) = join_parent()
    gc.disable()  # imports leave little garbage, and looking for it would take a tenth of their time
    preload()
    gc.enable()
    gc.collect()
    gc.freeze()  # or a child's collections would write to every object, and so copy its page
    trim_heap()
    while True:
        name, descriptors, _, _ = socket.recv_fds(channel, _MESSAGE_BYTES, _MOST_DESCRIPTORS)
        if not name:
            sys.exit()
        if not (pid := _fork_orphan()):
            break
        for descriptor in descriptors:
            os.close(descriptor)
        channel.sendall(b"%d" % pid)
    channel.close()
    os.close(int(sys.argv[2]))  # the fork server's own lifeline
    sys.argv[1:] = arguments_for(name.decode(), descriptors)


def _fork_orphan() -> int:
    """Returns 0 in the child, which leads a process group, and here its id, once it has been adopted."""
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as incoming:
        with os.fdopen(writer, "wb", buffering=0) as outgoing:
            if not (between := os.fork()):
                if not (pid := os.fork()):
                    os.setpgid(0, 0)
                    return 0
                os.setpgid(pid, pid)  # both do, since either may run first
                outgoing.write(b"%d" % pid)
                os._exit(0)
        with suppress(ChildProcessError):
            os.waitpid(between, 0)
        return int(incoming.read())
