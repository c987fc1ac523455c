"""The fallback ladder of a GPU. Each rung is tried on top of those below it, and one that fails is left out."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from serrate.core.cache.entries import Entry
from serrate.errors import DeviceLost, LoadError

EAGER, TRITON, HOST_LOOKUPS, GRAPHS, INDUCTOR = "eager", "triton", "native lookups", "cuda graphs", "inductor"
_REMEMBERED_SECONDS = 3600  # the fault may have been another model's, or the hardware's
_FAULTED = "it faulted the device at an earlier start"


class Ladder:
    """A fault ends the process, so its rung is noted beside the model for the next one."""

    def __init__(self, entry: Entry, name: str, rungs: Sequence[str], clock: Callable[[], float] = time.time) -> None:
        self._entry, self._name, self._rungs, self._clock = entry, name, rungs, clock

    def faulted(self) -> dict[str, str]:
        """Raises `LoadError` if eager torch is among them."""
        notes = {rung: self._entry.read_note(self._note(rung)) for rung in self._rungs}
        found = {rung for rung, at in notes.items() if at and self._clock() - float(at) < _REMEMBERED_SECONDS}
        if EAGER in found:
            raise LoadError(f"{_FAULTED}, on torch's own operators; a start an hour after that will try again")
        return {rung: _FAULTED for rung in self._rungs if rung in found}

    def climb(self, trial: Callable[[str, Collection[str]], str | None], dropped: dict[str, str]) -> dict[str, str]:
        """`dropped`, and the rungs for which `trial`, given those dropped so far, has a cause."""
        dropped = dict(dropped)
        for rung in self._rungs:
            with self._blaming(rung):
                if rung not in dropped and (cause := trial(rung, dropped)):
                    dropped[rung] = cause
        return dropped

    @contextmanager
    def on_top(self, dropped: Collection[str]) -> Iterator[None]:
        """A fault in here is put down to the highest rung in use."""
        with self._blaming([rung for rung in self._rungs if rung not in dropped][-1]):
            yield

    @contextmanager
    def _blaming(self, rung: str) -> Iterator[None]:
        try:
            yield
        except DeviceLost:
            self._entry.write_note(self._note(rung), str(self._clock()).encode())
            raise

    def _note(self, rung: str) -> str:
        return f"fault-{self._name}-{rung.replace(' ', '-')}"
