"""One timer for all the deadlines that fall close together. A timer each would add a sixth to a one-row request."""

import asyncio
import math
from collections.abc import Callable
from time import perf_counter

TICK_SECONDS = 0.002

Expire = Callable[[], None]


class Deadlines:
    """They are by `perf_counter`, and each is met up to a tick late."""

    def __init__(self) -> None:
        self._ticks: dict[int, tuple[set[Expire], asyncio.TimerHandle]] = {}

    def add(self, deadline: float, expire: Expire) -> None:
        tick = math.ceil(deadline / TICK_SECONDS)
        if tick not in self._ticks:
            timer = asyncio.get_running_loop().call_later(tick * TICK_SECONDS - perf_counter(), self._expire, tick)
            self._ticks[tick] = set(), timer
        self._ticks[tick][0].add(expire)

    def discard(self, deadline: float, expire: Expire) -> None:
        if found := self._ticks.get(tick := math.ceil(deadline / TICK_SECONDS)):
            due, timer = found
            due.discard(expire)
            if not due:
                timer.cancel()
                del self._ticks[tick]

    def _expire(self, tick: int) -> None:
        for expire in self._ticks.pop(tick)[0]:
            expire()
