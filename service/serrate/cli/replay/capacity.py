"""The search for the highest rate that a server holds. Pure logic."""

import math
from collections.abc import Callable

LEAST_RATE = 1.0
PRECISION = 1.05
MOST_RATE = 1e6


def find_capacity(holds: Callable[[float], bool], start: float) -> float | None:
    """Doubles or halves until one rate holds and another fails, and narrows them to within 5%. None if none holds.

    A rate has to fail twice, since one hiccup would otherwise cap the whole search.
    """
    held, failed, rate = 0.0, math.inf, max(LEAST_RATE, start)
    while failed > max(held * PRECISION, LEAST_RATE) and held < MOST_RATE:
        if holds(rate) or holds(rate):
            held = rate
        else:
            failed = rate
        rate = held * 2 if failed == math.inf else math.sqrt(held * failed) or max(LEAST_RATE, failed / 2)
        rate = float(f"{rate:.3g}")
    return held or None
