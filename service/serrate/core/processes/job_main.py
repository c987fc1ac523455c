"""The entry point of the child that `jobs.run_in_subprocess` starts.

Each request names a function of this module. Any number of `PROGRESS` replies follow, and then one of the others.
"""

import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from serrate.core.host import release_memory
from serrate.core.processes.channel import frame, read_frame
from serrate.core.processes.child import join_parent
from serrate.errors import SerrateError

PREPARING = "preparing"
PROGRESS, DONE, RAISED, FAILED = "progress", "done", "raised", "failed"

Progress = Callable[[int, int], None]
"""Gets the bytes done and the bytes in all."""


def give_way(niceness: int, preload: Sequence[str], progress: Progress) -> None:
    """Be the first to go when memory is short. The first call comes before any thread, so all inherit the priority."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if niceness:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, niceness)
    if niceness >= 19:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    for module in preload:
        import_module(module)


def call(function: str, arguments: Sequence[object], progress: Progress | None) -> Any:
    """`function` is "module:name"."""
    module, _, name = function.partition(":")
    return getattr(import_module(module), name)(*arguments, progress=progress)


def main() -> None:
    (channel,) = join_parent()
    incoming, sending = channel.makefile("rb"), threading.Lock()

    def send(data: bytes) -> None:
        with sending:
            channel.sendall(data)

    while incoming.peek(1):
        reply = _reply(incoming.read, lambda done, total: send(frame([PROGRESS, (done, total)])))
        for stream in (sys.stdout, sys.stderr):  # this process ends by being killed
            with suppress(Exception):
                stream.flush()
        send(reply)
        del reply
        release_memory()  # so that one job's garbage does not count against the next


def _reply(read: Callable[[int], bytes], progress: Progress) -> bytes:
    try:
        step, *arguments = read_frame(read)
        return frame([DONE, globals()[step](*arguments, progress)])
    except BaseException as error:
        if isinstance(error, SerrateError | OSError):
            with suppress(Exception):  # not every exception survives pickling
                return frame([RAISED, pickle.loads(pickle.dumps(error))])
        line = str(error).strip().partition("\n")[0][:300]
        return frame([FAILED, (f"{type(error).__name__}: {line}".removesuffix(": "), traceback.format_exc())])


if __name__ == "__main__":
    main()
