"""For `serrate serve --import`: keeps the process's CPU seconds, and the model's part of them, in a mapped file."""

import os
from collections.abc import Callable
from time import process_time, thread_time
from typing import Any

import numpy as np

from serrate.engine.engine import Engine

_clocks: Any = np.memmap(os.environ["BENCHMARK_CLOCKS"], np.float64, "r+").data  # the process, and each method


def _timed(method: Callable[[Engine, Any], Any], at: int) -> Callable[[Engine, Any], Any]:
    def timed(engine: Engine, batch: Any) -> Any:
        start = thread_time()
        try:
            return method(engine, batch)
        finally:
            _clocks[at] += thread_time() - start
            _clocks[0] = process_time()

    return timed


for _at, _name in enumerate(("prepare", "run"), 1):
    setattr(Engine, _name, _timed(getattr(Engine, _name), _at))
