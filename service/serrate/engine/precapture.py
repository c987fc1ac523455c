"""Captures a plan's CUDA graphs before it serves, so that no request waits for one."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from serrate.engine.buckets import padded
from serrate.engine.engine import Engine
from serrate.engine.launching import DeviceRoute
from serrate.engine.plan import SHARED_FROM_ROWS, SIZE_CLASSES, Plan
from serrate.engine.verifier import REFUSED, Check, time_batch
from serrate.errors import RequestError


def capture_all(plan: Plan, checks: Sequence[Check]) -> str | None:
    """The largest first, so that the others fit into its memory. Returns why one could not be captured, if so.

    Shared work is captured for one request to a batch. Other counts are captured when they first come.
    """
    wanted: dict[tuple[int, DeviceRoute], None] = {}
    for routes in (plan.routes, *(routes for _, routes in plan.shared)):
        for size_class, route in enumerate(routes):
            if isinstance(route, DeviceRoute) and size_class:
                least = max(1 << size_class - 1, SHARED_FROM_ROWS if route.program.shared else 1)
                most = np.inf if size_class == SIZE_CLASSES - 1 else (1 << size_class) - 1
                spans = pairwise((0, *route.buckets))
                wanted |= {(high, route): None for low, high in spans if max(low + 1, least) <= min(high, most)}
    if not wanted or not checks:
        return None
    row, context = checks[0].rows.take(np.array([0])), next(iter(wanted))[1].context
    context.forget_graphs()  # the tuner's came in no order, and some are of routes that lost
    for count, route in sorted(wanted, key=lambda pair: -pair[0]):
        with suppress(*REFUSED, RequestError):
            time_batch(Engine(Plan.of(route), context.device), padded(row, count, 0, False))
    for _, route in wanted:
        route.proved = True
    return next(filter(None, (route.failure for _, route in wanted)), None)
