"""The fallback chain of a GPU. Each level is tried on top of those below it, and one that fails is left out."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from serrate.core.cache.entries import Entry
from serrate.errors import DeviceLost, LoadError

EAGER, TRITON, HOST_LOOKUPS, GRAPHS, INDUCTOR = "eager", "triton", "native lookups", "cuda graphs", "inductor"
_REMEMBERED_SECONDS = 3600  # the fault may have been another model's, or the hardware's
_FAULTED = "it faulted the device at an earlier start"


class FallbackChain:
    """A fault ends the process, so its level is noted beside the model for the next one."""

    def __init__(self, entry: Entry, name: str, levels: Sequence[str], clock: Callable[[], float] = time.time) -> None:
        self._entry, self._name, self._levels, self._clock = entry, name, levels, clock

    def faulted(self) -> dict[str, str]:
        """Raises `LoadError` if eager torch is among them."""
        notes = {level: self._entry.read_note(self._note(level)) for level in self._levels}
        found = {level for level, at in notes.items() if at and self._clock() - float(at) < _REMEMBERED_SECONDS}
        if EAGER in found:
            raise LoadError(f"{_FAULTED}, on torch's own operators; a start an hour after that will try again")
        return {level: _FAULTED for level in self._levels if level in found}

    def probe(self, trial: Callable[[str, Collection[str]], str | None], dropped: dict[str, str]) -> dict[str, str]:
        """`dropped`, and the levels for which `trial`, given those dropped so far, has a cause. Raises `LoadError`."""
        dropped = dict(dropped)
        for level in self._levels:
            with self._blaming(level):
                if level not in dropped and (cause := trial(level, dropped)):
                    dropped[level] = cause
            if EAGER in dropped:
                raise LoadError(f"on {self._name}, with the back end {EAGER}, {dropped[EAGER]}")
        return dropped

    @contextmanager
    def on_top(self, dropped: Collection[str]) -> Iterator[None]:
        """A fault in here is put down to the highest level in use."""
        with self._blaming([level for level in self._levels if level not in dropped][-1]):
            yield

    @contextmanager
    def _blaming(self, level: str) -> Iterator[None]:
        try:
            yield
        except DeviceLost:
            self._entry.write_note(self._note(level), str(self._clock()).encode())
            raise

    def _note(self, level: str) -> str:
        return f"fault-{self._name}-{level.replace(' ', '-')}"
