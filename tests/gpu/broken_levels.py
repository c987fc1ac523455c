"""A stand-in device on which a rung is broken, in the way that `BROKEN_LEVEL` names."""

import os
from functools import partial

from serrate.engine.backends.triton import lookups
from tests.gpu import lookup_twin, stand_in


def _misses_by_one(group, batch, out):
    lookup_twin.launch(group, batch, out)
    out += 1


def _reads_outside(group, batch, out):
    raise IndexError("an illegal memory access")


def _refuse(*_, **__):
    raise RuntimeError("operation not permitted when stream is capturing")


match os.environ["BROKEN_LEVEL"]:
    case "wrong":
        lookups.launch = partial(stand_in.launch, _misses_by_one)
    case "fault":
        lookups.launch = partial(stand_in.launch, _reads_outside)
    case "capture":
        stand_in.api.CUDAGraph.capture_begin = _refuse
