"""When to try again, and when to stop."""

import random
import time
from collections.abc import Callable

from serrate_client.errors import DeadlineExceeded

FIRST_BACKOFF, LONGEST_BACKOFF = 0.1, 2.0  # seconds
FOREVER = 1e6  # seconds. Sockets and X-Timeout-Ms can't count much further.


class Budget:
    """The time and the retries that one call has left."""

    def __init__(
        self,
        timeout: float,
        retries: int,
        clock: Callable[[], float] = time.monotonic,
        jitter: Callable[[], float] = random.random,
    ) -> None:
        self._timeout, self._retries, self._clock, self._jitter = timeout, retries, clock, jitter
        self._deadline = clock() + timeout
        self._backoff = FIRST_BACKOFF

    def seconds_left(self) -> float | None:
        """None where there is no deadline. Raises once it has passed."""
        left = self._deadline - self._clock()
        if left <= 0:
            raise self.exceeded()
        return None if left > FOREVER else left

    def exceeded(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"no answer within the timeout of {self._timeout:g} s")

    def take_pause(self, retry_after: float | None) -> float | None:
        """Spends a retry, and returns the seconds to wait before it. None where it is time to give up."""
        least = retry_after or 0.0
        spare = self._deadline - self._clock() - least
        if self._retries <= 0 or spare <= 0:
            return None
        # Callers who were all told the same wait must not all come back at once. Half the time stays for the attempt.
        spread = min(max(self._backoff, least / 2), spare / 2)
        self._retries -= 1
        self._backoff = min(2 * self._backoff, LONGEST_BACKOFF)
        return least + self._jitter() * spread
