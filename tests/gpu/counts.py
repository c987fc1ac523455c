"""What the stand-in device has been asked to do. Importing this does not register the device."""

from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np

VARIABLE = "STAND_IN_COUNTS"
"""Names a file to count in, so that a test can read the counts of a server's engine."""
KINDS = ("copies_in", "launches", "graph_launches", "copies_out", "waits", "spins", "captures")
"""`launches` are of single operators and kernels, outside any graph. `spins` are waits for events that hold a core."""


class Counts:
    def __init__(self, path=None):
        self._numbers = np.zeros(len(KINDS), np.int64)
        if path:
            mode = "r+" if Path(path).exists() else "w+"
            self._numbers = np.asarray(np.memmap(path, np.int64, mode, shape=len(KINDS)))

    def add(self, kind):
        self._numbers[KINDS.index(kind)] += 1

    def read(self):
        return Counter(dict(zip(KINDS, self._numbers.tolist(), strict=True)))

    @contextmanager
    def during(self):
        """Yields a dict which, after the block, holds each count that rose in it."""
        before, risen = self.read(), {}
        yield risen
        risen.update(self.read() - before)
