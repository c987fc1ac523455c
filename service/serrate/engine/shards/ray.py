"""A model's shards as Ray actors: finds or starts them, calls them, and watches over them."""

import logging
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError

from serrate.core.digests import digest
from serrate.core.host import size
from serrate.core.rows import Array
from serrate.engine.shards.actor import ShardActor, ShardStatus
from serrate.engine.shards.backend import Order
from serrate.engine.shards.reading import ShardPlan
from serrate.errors import ConfigError, LoadError, NotReady

log = logging.getLogger(__name__)

NAMESPACE = "serrate"
LEASE_SECONDS = 120.0
"""How long shards outlive their last user: long enough for a replica to be replaced."""
_TIMEOUT_SECONDS = 5.0
_WATCH_SECONDS = 0.5
_START_SECONDS, _SLOWEST_BYTES_A_SECOND = 300.0, 20e6
_AWAY = "a shard of the model's tables is restarting; try again shortly"


class RayShards:
    """Every process with the same plans gets the same actors. They stay for as long as any such object lives."""

    def __init__(self, plans: Sequence[ShardPlan]) -> None:
        if not ray.is_initialized():  # or Ray would start a cluster, with defaults that look outward
            raise ConfigError("sharded tables need a Ray cluster: use serrate serve, or connect to one first")
        self._plans, self._away = plans, False
        self._troubles: list[str] = []
        self._actors = [self._find_or_start(at) for at in range(len(plans))]
        self.checksums = self._wait_until_read()
        threading.Thread(target=_watch, args=(weakref.ref(self),), name="serrate-shards", daemon=True).start()

    def pool(self, orders: Sequence[Sequence[Order]]) -> list[list[Array]]:
        if self._away or not ray.is_initialized():
            raise NotReady(_AWAY)
        asked = [at for at, own in enumerate(orders) if own]
        try:
            calls = [self._actors[at].pool.remote(orders[at], self.checksums[at]) for at in asked]
            answers = dict(zip(asked, ray.get(calls, timeout=_TIMEOUT_SECONDS), strict=True))
            if all(answer is not None for answer in answers.values()):
                return [answers.get(at, []) for at in range(len(orders))]
        except RayTaskError as error:  # the batch is at fault, and the shard is well
            raise error.cause from None
        except RayError as error:
            log.warning("a shard did not answer: %s", type(error).__name__)
        self._away = True  # so that the next callers do not wait too
        raise NotReady(_AWAY)

    def discard(self) -> None:
        actors, self._actors = self._actors, []
        for actor in actors:
            ray.kill(actor, no_restart=True)

    def check(self) -> None:
        """Renews the leases, and notes whether every shard is there."""
        statuses, troubles = self._statuses(), []
        for at, (actor, status) in enumerate(zip(self._actors, statuses, strict=False)):
            if status.checksums != self.checksums[at]:
                troubles.append(f"shard {at}: {status.refusal or 'it is starting'}")
                if status.checksums is not None:
                    log.error("shard %d has read other bytes than before, so the archive is damaged", at)
                    ray.kill(actor, no_restart=False)
        if troubles != self._troubles:
            log.warning("%s", "; ".join(troubles) or "every shard is back")
        self._troubles, self._away = troubles, bool(troubles) or not self._actors

    def _find_or_start(self, at: int) -> Any:
        plan, model = self._plans[at], digest(self._plans)[:16]
        return (
            ray.remote(ShardActor)
            .options(
                name=f"serrate-shard-{model}-{at}",
                namespace=NAMESPACE,
                get_if_exists=True,
                lifetime="detached",
                max_restarts=-1,
                num_cpus=0,
                memory=plan.bytes,
                scheduling_strategy="SPREAD",
            )
            .remote(plan, LEASE_SECONDS)
        )

    def _statuses(self) -> list[ShardStatus]:
        actors, deadline, statuses = self._actors, time.monotonic() + _TIMEOUT_SECONDS, []
        for at, call in enumerate([actor.status.remote() for actor in actors]):
            try:
                statuses.append(ray.get(call, timeout=max(0.0, deadline - time.monotonic())))
            except ActorDiedError as error:  # for good, perhaps: its lease ran out, or somebody ended it
                cause = str(error).strip().rpartition("\n")[2] if error.actor_init_failed else None
                statuses.append(ShardStatus(None, cause))
                if actors is self._actors:
                    actors[at] = self._find_or_start(at)
            except RayError:
                statuses.append(ShardStatus(None))
        return statuses

    def _wait_until_read(self) -> list[tuple[int, ...]]:
        largest = max((plan.bytes for plan in self._plans), default=0)
        deadline = time.monotonic() + _START_SECONDS + largest / _SLOWEST_BYTES_A_SECOND
        while time.monotonic() < deadline:
            statuses = self._statuses()
            if refusal := next((status.refusal for status in statuses if status.refusal), None):
                raise LoadError(f"a shard can't read it: {refusal}")
            if len(read := [status.checksums for status in statuses if status.checksums]) == len(statuses):
                return read
            time.sleep(_WATCH_SECONDS)
        self.discard()  # an actor that never starts has no lease to run out
        raise LoadError(f"its shards did not start: each needs a node with {size(largest)} free, so try more --shards")


def _watch(held: "weakref.ref[RayShards]") -> None:
    while ray.is_initialized() and (shards := held()):
        try:
            shards.check()
        except Exception as error:  # the cluster's head may be away, and only this thread ends an outage
            log.warning("can't check the shards: %s: %.200s", type(error).__name__, error)
        del shards
        time.sleep(_WATCH_SECONDS)
