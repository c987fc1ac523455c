"""The Ray actor that is one shard. It belongs to no replica, and ends itself once nobody asks after it."""

import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import ray

from serrate.core.rows import Array
from serrate.engine.shards.backend import Order, fill
from serrate.engine.shards.reading import Shard, ShardPlan, read_shard
from serrate.errors import LoadError

_RETRY_SECONDS = 1.0


class ShardStatus(NamedTuple):
    checksums: tuple[int, ...] | None  # None until it has read its part
    refusal: str | None = None


class ShardActor:
    """It reads on a thread of its own, so that a call meanwhile is answered at once."""

    def __init__(self, plan: ShardPlan, lease_seconds: float) -> None:
        self._shard: Shard | None = None
        self._refusal: str | None = None
        self._asked_at = time.monotonic()
        self._handle = ray.get_runtime_context().current_actor
        threading.Thread(target=self._live, args=(plan, lease_seconds), daemon=True).start()

    def status(self) -> ShardStatus:
        """Renews the lease."""
        self._asked_at = time.monotonic()
        return ShardStatus(self._shard.checksums) if self._shard else ShardStatus(None, self._refusal)

    def pool(self, orders: Sequence[Order], checksums: tuple[int, ...]) -> list[Array] | None:
        """None unless it holds the very bytes that the caller has checked, which after a restart it may not."""
        return fill(orders, self._shard.matrices) if self._shard and self._shard.checksums == checksums else None

    def _live(self, plan: ShardPlan, lease_seconds: float) -> None:
        while time.monotonic() < self._asked_at + lease_seconds:
            try:
                self._refusal = None
                self._shard = self._shard or read_shard(plan)
            except Exception as error:  # the file may come back, and memory too
                cause = error if isinstance(error, LoadError) else f"{type(error).__name__}: {error!s:.200}"
                self._refusal = f"on {ray.util.get_node_ip_address()}, {cause}"
            time.sleep(_RETRY_SECONDS)
        ray.kill(self._handle, no_restart=True)
