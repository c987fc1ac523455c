"""Times engines against each other, and so decides which batches the native one gets."""

import math
import time
from collections.abc import Sequence

import numpy as np

from serrate import extension
from serrate.engine import Engine
from serrate.engine.eager import EagerEngine
from serrate.engine.fastest import Fastest
from serrate.engine.native import NativeEngine
from serrate.engine.program import Program
from serrate.engine.steps import Unsupported
from serrate.loading.probing import Probe
from serrate.rows import Rows

_SIZES = (1, 8, 64, 256)
_LONG_ENOUGH_SECONDS = 0.02  # larger batches are taken to go the same way


def with_native(eager: EagerEngine, program: Program, probe: Probe) -> tuple[Engine, str]:
    """The engine to serve with, and for which batches it is the native one, or why for none."""
    signature = probe.signature
    if extension.MISSING:
        return eager, f"no: {extension.MISSING}"
    counts = sorted({signature.shapes.nearest(size) for size in _SIZES})
    samples = [probe.sample(count, longest=2, positive=True) for count in counts]
    try:
        native = NativeEngine(program, signature)
        if not probe.agree(eager, native, [*probe.samples(), *samples]):
            return eager, "no: it gave other scores"
    except Unsupported as reason:
        return eager, f"no: {reason}"
    except Exception as error:  # whatever it is, it costs only speed
        return eager, f"no: {type(error).__name__}: {error}"
    below = math.inf
    for rows in samples:
        plain, quick = race([eager, native], rows, on_cpu=True, turns=5)
        if quick > plain:
            below = len(rows)
        if quick > min(plain, _LONG_ENOUGH_SECONDS):
            break
    if below == len(samples[0]):
        return eager, "no: it measured no faster"
    return Fastest(eager, native, below), "for all batches" if below == math.inf else f"for batches under {below} rows"


def race(engines: Sequence[Engine], rows: Rows, on_cpu: bool, turns: int = 9) -> list[float]:
    """The least of each one's seconds. On the CPU it is this thread's time, as the server may be busy meanwhile."""
    clock = time.thread_time if on_cpu else time.perf_counter
    times = np.empty((turns, len(engines)))
    for turn in times:
        for at, engine in enumerate(engines):
            start = clock()
            engine.run(engine.prepare(rows))
            turn[at] = clock() - start
    return [float(seconds) for seconds in times.min(axis=0)]
