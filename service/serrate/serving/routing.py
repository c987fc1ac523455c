"""Which of a model's versions takes a request. Pure logic."""

import math
import random
from collections.abc import Mapping

from xxhash import xxh3_64_intdigest


def pick_version(name: str, shares: Mapping[str, float], route_key: bytes | None) -> str:
    """At random or, with a key, the same in every process.

    Each version draws a time for the key, and the earliest wins. A larger share makes only its own times earlier, so
    keys move only to it. The model's name is in the draw, so that two models' tests are independent.
    """
    if not route_key:
        return random.choices([*shares], [*shares.values()])[0]

    def time_of(version: str) -> float:
        bits = xxh3_64_intdigest(b"\0".join([name.encode(errors="replace"), version.encode(), route_key])) >> 11
        return -math.log((bits + 0.5) / 2**53) / shares[version] if shares[version] else math.inf

    return min(sorted(shares), key=time_of)
