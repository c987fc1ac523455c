"""The child's side of `run_in_subprocess`: `python -m serrate.core.subprocess.main CHANNEL LIFELINE NICENESS`.

A job is two exchanges of pickles, each after its length. The parent sends the modules to preload and gets `DONE`.
Then it sends the call, and gets any number of `PROGRESS`, and one of `DONE`, `RAISED` and `FAILED`.
"""

import fcntl
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from serrate.core.host import release_memory
from serrate.errors import SerrateError

PROGRESS, DONE, RAISED, FAILED = "progress", "done", "raised", "failed"
LENGTH = struct.Struct("<Q")


def framed(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


def main(channel: str, lifeline: str, niceness: str) -> None:
    for descriptor in (channel, lifeline):
        os.set_inheritable(int(descriptor), False)
    _end_with_parent(int(lifeline))
    _give_way(int(niceness))
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # to a terminal this is a background job, which printing may stop
    _serve(socket.socket(fileno=int(channel)))


def _end_with_parent(lifeline: int) -> None:
    """Have the kernel kill this process group when the parent's end of the pipe closes.

    A watching thread would need the GIL. PR_SET_PDEATHSIG follows the parent's thread, and spares the group.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(lifeline, 1)
        sys.exit(1)  # it had closed already


def _give_way(niceness: int) -> None:
    """Be the first to go when memory is short. This runs before any thread starts, so all inherit the priority."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if niceness:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, niceness)
    if niceness >= 19:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def _serve(channel: socket.socket) -> None:
    incoming, sending = channel.makefile("rb"), threading.Lock()

    def send(message: bytes) -> None:
        with sending:
            channel.sendall(message)

    def call(job: tuple[str, Sequence[object]]) -> object:
        module, _, name = job[0].partition(":")
        function = getattr(import_module(module), name)
        return function(*job[1], progress=lambda done, total: send(framed((PROGRESS, (done, total)))))

    while True:
        for step in (_preload, call):
            if not (header := incoming.read(LENGTH.size)):
                return
            reply = _reply(step, incoming.read(*LENGTH.unpack(header)))
            for stream in (sys.stdout, sys.stderr):  # this process ends by being killed
                with suppress(Exception):
                    stream.flush()
            send(reply)
        del reply
        release_memory()  # so that one job's garbage does not count against the next


def _preload(modules: Sequence[str]) -> None:
    for module in modules:
        import_module(module)


def _reply(step: Callable[[Any], object], request: bytes) -> bytes:
    try:
        return framed((DONE, step(pickle.loads(request))))
    except BaseException as error:
        if isinstance(error, SerrateError | OSError):
            with suppress(Exception):  # not every exception survives pickling
                return framed((RAISED, pickle.loads(pickle.dumps(error))))
        line = str(error).strip().partition("\n")[0][:300]
        return framed((FAILED, (f"{type(error).__name__}: {line}".removesuffix(": "), traceback.format_exc())))


if __name__ == "__main__":
    main(*sys.argv[1:])
