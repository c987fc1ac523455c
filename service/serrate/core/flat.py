"""Large tables that are one run of bytes, so that every process of a host can map the same file."""

from collections.abc import Callable
from typing import Any


class FlatTable:
    def __init__(self, table: Any) -> None:
        self.table = memoryview(table).toreadonly()
        self.reopening: Callable[[], tuple[Any, ...] | None] = lambda: None
        """Where it is mapped, gives the call that maps it in another process. It is then pickled as that."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reopening() or (type(self), (bytes(self.table),))
