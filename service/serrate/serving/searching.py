"""Runs a model's retrievals in turn, on a thread of their own, so that they hold up no batch."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import NamedTuple

from serrate.core.ranking import Search
from serrate.core.rows import Rows, Scores
from serrate.core.settings import Settings
from serrate.core.vocabulary import Word
from serrate.errors import DeadlineExceeded, Overloaded, RequestError, drop_traceback
from serrate.serving.batching.jobs import Done, Scored, Ticket

NEWEST_SHARE = 0.25


class Found(NamedTuple):
    """The best items of a revision."""

    scores: Scores
    keys: list[Word]
    revision: str


class Searching:
    """Use it from one event loop only. `search` raises nothing but `RequestError`."""

    def __init__(self, search: Callable[[Rows, Search], Found], settings: Settings) -> None:
        self._search, self._settings = search, settings
        self._thread = ThreadPoolExecutor(1, "serrate-search")
        self._waiting, self._seconds = 0, 0.0

    def submit(self, row: Rows, search: Search, deadline: float, done: Done) -> Ticket:
        """As `Scheduler.submit`."""
        if self._waiting >= self._settings.max_queue or self._waiting * self._seconds > self._settings.target_ms / 1000:
            raise Overloaded(f"{self._waiting} retrievals are waiting; try again shortly")
        self._waiting += 1
        running = asyncio.get_running_loop().run_in_executor(
            self._thread, self._run, row, search, perf_counter(), deadline
        )
        running.add_done_callback(partial(self._end, done))
        return running

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _run(self, row: Rows, search: Search, queued: float, deadline: float) -> Scored | RequestError:
        if (start := perf_counter()) >= deadline:
            return DeadlineExceeded("the request's time ran out while it was queued")
        try:
            scores, keys, revision = self._search(row, search)
        except RequestError as error:
            drop_traceback(error)
            return error
        self._seconds += NEWEST_SHARE * ((seconds := perf_counter() - start) - self._seconds)
        return Scored(scores, start - queued, 0.0, seconds, keys, revision)

    def _end(self, done: Done, running: asyncio.Future[Scored | RequestError]) -> None:
        self._waiting -= 1
        if not running.cancelled():
            done(running.result())
