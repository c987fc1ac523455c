"""An operator for `--import`, which returns its input unless the archive names a fault for it.

Each process that runs it leaves a file named after its id in the folder that `TEST_CALLERS` names.
"""

import os
import resource
import signal
import sys
import threading
from pathlib import Path

import torch

MEMORY_LIMIT = 1 << 29


def fault(x, kind):
    if folder := os.environ.get("TEST_CALLERS"):
        Path(folder, str(os.getpid())).touch()
    if kind == "crash" or (kind == "crash a worker" and sys.argv[1].startswith("worker")):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(signal.SIGSEGV)
    hoard = b"x" * MEMORY_LIMIT if kind == "hoard" else b""
    if hoard or kind == "hang":
        threading.Event().wait()
    return x.clone()


library = torch.library.Library("serrate_tests", "FRAGMENT")
library.define("fault(Tensor x, str kind) -> Tensor", tags=[torch.Tag.pointwise])
library.impl("fault", fault, "CPU")
library.impl("fault", lambda x, kind: torch.empty_like(x), "Meta")
