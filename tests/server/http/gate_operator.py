"""An operator for `--import`, which returns its input. Certain values make it wait, fail or lose the device.

The gate is the file that `TEST_GATE` names. While it reads "shut", a batch with HOLD waits, and so does importing this
module, which keeps a new process from loading any model.
"""

import os
import time
from pathlib import Path

import torch

from serrate.errors import DeviceLost

HOLD, FAIL, LOSE, CROWD = -1001, -1002, -1003, -1004  # far from any made-up row's values
ROWS_THAT_FIT = 5  # in a batch that has a row of CROWD
SECONDS_PER_ROW = float(os.environ.get("TEST_SECONDS_PER_ROW", 0))


def wait_for_gate():
    while (path := os.environ.get("TEST_GATE")) and Path(path).read_text() != "open":
        time.sleep(0.01)


def gate(x):
    """`x` is (rows,)."""
    values = set(x.tolist())
    if HOLD in values:
        print("holding", flush=True)
        wait_for_gate()
    if FAIL in values:
        raise RuntimeError("told to fail")
    if LOSE in values:
        raise DeviceLost("told to get lost")
    if CROWD in values and len(x) > ROWS_THAT_FIT:
        raise torch.OutOfMemoryError("told to run out of memory")
    if SECONDS_PER_ROW:
        time.sleep(SECONDS_PER_ROW * len(x))
    return x.clone()


# Not `custom_op`, whose first call spends seconds on importing torch's compiler.
library = torch.library.Library("serrate_tests", "FRAGMENT")
library.define("gate(Tensor x) -> Tensor", tags=[torch.Tag.pointwise])
library.impl("gate", gate, "CPU")
library.impl("gate", torch.empty_like, "Meta")
wait_for_gate()
