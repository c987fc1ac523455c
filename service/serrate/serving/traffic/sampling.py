"""Which requests to look at closely, so that looking takes a fixed share of the time. Pure logic."""

import math
import random

SHARE = 0.01
FREE_SECONDS = 0.03
DOUBLING_SECONDS = 0.005


class Pace:
    """Each sample adds its cost to a debt, which time pays off at `SHARE`. Past `FREE_SECONDS` of debt, the chance of
    being sampled halves with every `DOUBLING_SECONDS` more. So the debt stays near a tenth of a second at any load.

    The gap to the next sample is drawn in requests. A gap in time would favour those that come after a long wait.
    """

    def __init__(self, now: float, seed: int | None = None) -> None:
        self._debt, self._then, self._random = 0.0, now, random.Random(seed)
        self.stride = 1.0
        """One request in this many is sampled, so each sample stands for as many."""

    def gap(self, now: float, spent: float = 0.0) -> int:
        """How many requests from now the next sample is. The draw has no memory, so it may be repeated at any time."""
        self._debt = max(0.0, self._debt - SHARE * (now - self._then)) + spent
        self._then = now
        self.stride = 2 ** min(40.0, max(0.0, self._debt - FREE_SECONDS) / DOUBLING_SECONDS)
        if self.stride == 1:
            return 1
        return 1 + int(self._random.expovariate(-math.log1p(-1 / self.stride)))
