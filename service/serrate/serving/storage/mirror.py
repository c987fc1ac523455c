"""Keeps a folder of the cache in step with a bucket, for as long as the server runs."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from itertools import count

from serrate.core.settings import Settings
from serrate.engine.job import cache_dir_of
from serrate.errors import LoadError
from serrate.serving.catalogue import Problem
from serrate.serving.model import ModelInfo
from serrate.serving.storage.bucket import Bucket, StoreError
from serrate.serving.storage.local import LocalCopy
from serrate.serving.storage.sync import Progress, Served, Sync

log = logging.getLogger(__name__)

SETTLE_SECONDS = 1.0
"""Between the two listings that must agree, unless polls are closer."""
STEPS_AT_START = 3


class Mirror:
    def __init__(self, url: str, settings: Settings) -> None:
        self._url, self._poll_seconds = url, settings.poll_seconds
        bucket = Bucket(url)
        self._copy = LocalCopy(cache_dir_of(settings) / "mirrors" / bucket.identity, bucket.folder_name)
        self._sync, self._served = Sync(bucket, self._copy), Served()
        self.path = self._copy.root / (bucket.archive or "")
        """What to serve."""
        self.problems: list[Problem] = []
        """One with no name concerns the whole store."""

    async def start(self) -> None:
        """Returns once the copy has caught up, or can't. Raises `LoadError` if it then holds nothing to serve."""
        for steps in count(1):
            progress = await self._step()
            absent = progress.waiting - self._sync.held().keys()
            if not progress.waiting or (steps >= STEPS_AT_START and not absent):  # updates may never pause
                break
            await self._pause(progress)
        if not self._sync.held():
            raise LoadError(next((problem.error for problem in progress.problems), f"{self._url} holds no model"))
        self._note(progress.problems)

    async def follow(self, on_step: Callable[[], None]) -> None:
        """Never returns."""
        progress = Progress()
        while True:
            await self._pause(progress)
            progress = await self._step()
            self._note(progress.problems)
            on_step()

    def hear(self, serving: Iterable[ModelInfo], problems: Iterable[Problem]) -> None:
        """What the server has made of the copy. A version that failed calls for the one before it."""
        versions = {(info.name, info.version) for info in serving}
        self._served = Served(versions, {(problem.name, problem.version) for problem in problems} - versions)

    async def _pause(self, progress: Progress) -> None:
        await asyncio.sleep(min(self._poll_seconds, SETTLE_SECONDS) if progress.waiting else self._poll_seconds)

    async def _step(self) -> Progress:
        """On a daemon thread, so that a long download does not hold up the server's exit."""
        done = Future[Progress]()
        done.set_running_or_notify_cancel()
        threading.Thread(target=lambda: done.set_result(self._try_step()), name="mirror", daemon=True).start()
        return await asyncio.wrap_future(done)

    def _try_step(self) -> Progress:
        try:
            return self._sync.step(self._served)
        except StoreError as error:
            cause = str(error)
        except OSError as error:
            cause = f"can't copy {self._url} to {self._copy.root}: {error.strerror}; mend that, or set --cache-dir"
        except Exception as error:  # whatever the store sends, the next poll must come
            cause = f"can't follow {self._url}: {error!r:.200}"
        return Progress([Problem("", "", cause), *(problem for problem in self.problems if problem.name)])

    def _note(self, problems: list[Problem]) -> None:
        """Logs each problem when it begins. Its words may differ from one poll to the next."""
        known, current = ({(p.name, p.version) for p in each} for each in (self.problems, problems))
        for problem in problems:
            if (problem.name, problem.version) in known:
                continue
            if problem.name:
                what = f"version {problem.version}" if problem.version else "its files"
                log.error("%r can't fetch %s: %s", problem.name, what, problem.error)
            else:
                log.error("%s; what is in the cache goes on serving", problem.error)
        if ("", "") in known - current:
            log.info("%s is being followed again", self._url)
        self.problems = problems
