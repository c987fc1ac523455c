"""Which requests are taken, judged by their heads alone. Pure logic: no I/O, and no clock of its own."""

import math
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol

from serrate.core.settings import Settings
from serrate.errors import Overloaded, TooLarge

UNCOUNTED_BYTES = 16 * 1024  # the limit on waiting requests bounds these
TIMEOUT_SHARE = 0.75
"""How much of a request's timeout its estimate may fill. The rest is for errors in that estimate."""
UPLOAD_SECONDS, GRACE_SECONDS = 2.0, 0.2
"""An upload keeps the room that it announced while, after the grace, it is on course to end in so many seconds."""
SWEEP_EVERY_SECONDS = 0.05
FIRST_SECONDS_PER_BYTE = 1e-8
NEWEST_SHARE = 0.1


class Load:
    """One model's large bodies."""

    def __init__(self) -> None:
        self.undecoded = 0
        """Bytes that are admitted, and not in its queue yet."""
        self.queued: dict[Claim, int] = {}
        """The bytes of each that is. `wait` counts only its first pieces, all that a small request waits for."""
        self.seconds_per_byte = FIRST_SECONDS_PER_BYTE
        """To decode and score."""


class Admitting(Protocol):
    """What admission needs to know of a model."""

    name: str
    users: int
    load: Load

    @property
    def wait(self) -> float: ...


@dataclass
class _Unnamed:
    """Stands for the model of each body that names its own only inside, as a gRPC message does."""

    name: str = ""
    users: int = 0
    load: Load = field(default_factory=Load)
    wait: float = 0.0


@dataclass(slots=True, eq=False)
class Claim:
    """The room that one large body has."""

    model: Admitting
    since: float
    size: int = 0
    received: int = 0
    pending: bool = True
    """Whether it counts as work that a newcomer would wait for: from its head to the queue, unless it dawdles."""


class Admission:
    """Half of the memory for bodies is for whoever comes first. The other is kept in equal parts for each model.

    A body's whole size is reserved at its head. Counted only as they arrive, a crowd of uploads would all be cut off
    halfway. One that then dawdles loses what it has not filled, so nobody holds room by announcing a body.
    """

    def __init__(self, settings: Settings) -> None:
        self.max_body_bytes = settings.max_body_bytes
        self._half = max(settings.max_bodies_bytes // (settings.workers or 1) // 2, settings.max_body_bytes)
        self._target, self._max_users = settings.target_ms / 1000, 2 * settings.max_queue
        self._held: Counter[str] = Counter()  # bytes, by model
        self._reserved: set[Claim] = set()
        self._swept, self._unnamed = 0.0, _Unnamed()
        self.models = 1

    def admit(self, model: Admitting, size: int, timeout: float, now: float) -> Claim | None:
        """Raises for a request that can't be in time, or has no room. `size` is 0 where it is not known yet."""
        if self._reserved and now - self._swept > SWEEP_EVERY_SECONDS:
            self._sweep(now)
        if size > self.max_body_bytes:
            raise self._too_large()
        load = model.load
        if wait := _wait_for(model):  # an idle model tries anything
            seconds = wait + size * load.seconds_per_byte
            if size > UNCOUNTED_BYTES and timeout < math.inf:
                ahead = load.undecoded + sum(min(other, size) for other in load.queued.values())
                seconds = max(seconds, (ahead + size) * load.seconds_per_byte)
            if wait > self._target or seconds > TIMEOUT_SHARE * timeout:
                raise Overloaded(f"the request would take about {seconds * 1e3:.0f} ms; try again shortly")
        if model.users > self._max_users:
            raise Overloaded(f"the model has {model.users} requests in hand; try again shortly")
        if size <= UNCOUNTED_BYTES:
            return None
        self._resize(claim := Claim(model, now), size)
        self._reserved.add(claim)
        return claim

    def room(self, model: Admitting, seconds: list[float], timeout: float) -> int:
        """How many small requests `admit` would take in turn, if each adds those `seconds`. It has taken the first."""
        waits = list(accumulate(seconds[:-1], initial=_wait_for(model)))
        in_time = bisect_right(waits, min(self._target, TIMEOUT_SHARE * timeout))
        return max(1, min(in_time, self._max_users - model.users))

    def reserve(self, size: int, received: int, now: float) -> Claim:
        """Room for a body whose model is not known yet. Together, those have the share of one more model."""
        if self._reserved and now - self._swept > SWEEP_EVERY_SECONDS:
            self._sweep(now)
        if size > self.max_body_bytes:
            raise self._too_large()
        self._resize(claim := Claim(self._unnamed, now, received=received, pending=False), size)
        if received < size:
            self._reserved.add(claim)
        return claim

    def grow(self, model: Admitting, claim: Claim | None, received: int, now: float) -> Claim | None:
        """The body has that many bytes now, as it arrives or once it is gunzipped. Raises as `admit` does."""
        if received > self.max_body_bytes:
            raise self._too_large()
        if claim is None:
            if received <= UNCOUNTED_BYTES:
                return None
            claim = Claim(model, now, pending=False)
        claim.received = received
        if received >= claim.size:
            self._reserved.discard(claim)
            self._resize(claim, received)
        return claim

    def note_decoded(self, claim: Claim, seconds: float) -> None:
        """Its rows go to the queue. `seconds` is what decoding took, and what scoring will."""
        self._settle(claim)
        load = claim.model.load
        load.queued[claim] = claim.size
        load.seconds_per_byte += NEWEST_SHARE * (seconds / claim.size - load.seconds_per_byte)

    def release(self, claim: Claim) -> None:
        self._reserved.discard(claim)
        self._resize(claim, 0)
        claim.model.load.queued.pop(claim, None)

    def _resize(self, claim: Claim, size: int) -> None:
        model, more = claim.model, size - claim.size
        own = self._held[model.name] + more
        if more > 0 and self._held.total() + more > self._half and own * self.models > self._half:
            raise Overloaded("the bodies in flight fill the server's memory for them; try again shortly")
        self._held[model.name], claim.size = own, size
        if claim.pending:
            model.load.undecoded += more

    def _sweep(self, now: float) -> None:
        self._swept = now
        for claim in list(self._reserved):
            if claim.received < claim.size * (now - claim.since - GRACE_SECONDS) / UPLOAD_SECONDS:
                self._reserved.remove(claim)
                self._resize(claim, claim.received)
                self._settle(claim)

    def _settle(self, claim: Claim) -> None:
        if claim.pending:
            claim.model.load.undecoded -= claim.size
            claim.pending = False

    def _too_large(self) -> TooLarge:
        limit = self.max_body_bytes
        return TooLarge(f"the body is over the limit of {limit} bytes; send fewer rows or raise --max-body-bytes")


def _wait_for(model: Admitting) -> float:
    return model.wait + model.load.undecoded * model.load.seconds_per_byte
