"""Open-loop load: Poisson arrivals that don't wait for answers, each timed from when it was due.

So a server that stalls is charged for every request that it held up, and not only for the one that it had in hand.
"""

import asyncio
import random
import select
import selectors
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter, process_time

from serrate.cli.replay.connections import ConnectionPool, Failure, Response
from serrate.cli.replay.outcome import Outcome
from serrate.cli.replay.target import Target

CHORES_SECONDS = 0.2
SENDS_IN_A_ROW = 32  # a sender that is behind must still read answers
FIRST_CONNECTIONS = 8

Watcher = Callable[[Outcome, float], None]
"""Gets the outcome so far and the seconds gone, a few times a second. It may shorten `Outcome.seconds`."""


@dataclass(frozen=True)
class LoadTest:
    target: Target
    requests: Iterator[bytes]
    """Endless."""
    seconds: float
    timeout: float
    connections: int
    seed: int

    def offer(self, rate: float, watch: Watcher) -> Outcome:
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(_FineSelector())) as runner:
            return runner.run(self._offer(rate, watch))

    async def _offer(self, rate: float, watch: Watcher) -> Outcome:
        def on_end(due: float, end: Response | Failure) -> None:
            outcome.add(due, perf_counter() - start, end)

        outcome, pool = Outcome(rate, self.seconds), ConnectionPool(self.target, self.connections, on_end)
        draw = random.Random(self.seed)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(pool.prepare(FIRST_CONNECTIONS), self.timeout)
            start, cpu_start = perf_counter(), process_time()
            due = now = chores = 0.0
            while (sending := due < outcome.seconds and now < outcome.seconds + self.timeout) or outcome.in_flight:
                for _ in range(SENDS_IN_A_ROW * sending):
                    if (late := perf_counter() - start - due) < 0 or due >= outcome.seconds:
                        break
                    outcome.late.append(late)
                    pool.send(due, next(self.requests))
                    due += draw.expovariate(rate)
                if now >= chores:
                    chores = now + CHORES_SECONDS
                    pool.expire(now - self.timeout)
                    watch(outcome, now)
                wake = min(due, chores) if sending and due < outcome.seconds else now + 0.01
                await asyncio.sleep(wake - (perf_counter() - start))
                now = perf_counter() - start
            outcome.cpu_share, outcome.held_back = (process_time() - cpu_start) / now, pool.held_back
            outcome.unsent = round(max(0.0, outcome.seconds - due) * rate)
        finally:
            await pool.close()
        return outcome


class _FineSelector(selectors.DefaultSelector):
    """epoll waits whole milliseconds, which would be added to every latency."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout:
            select.select([self], [], [], timeout)
            timeout = 0
        return super().select(timeout)
