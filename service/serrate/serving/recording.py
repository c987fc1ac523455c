"""Gives each model in a process a recorder, and adds what they find to the profiles on disk.

Each process adds only what is new, under a lock. So workers, restarts and versions all merge in the one way.
"""

import asyncio
import logging
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from time import perf_counter, thread_time

from serrate.core.profile import Profile, add_to_file, merge
from serrate.core.settings import Settings
from serrate.errors import ConfigError
from serrate.repository.layout import PROFILE_SUFFIX
from serrate.serving.catalogue import Catalogue
from serrate.serving.model import Model
from serrate.serving.telemetry.metrics import Snapshot
from serrate.serving.traffic.recorder import Recorder
from serrate.serving.traffic.sampling import Pace

log = logging.getLogger(__name__)

TICK_SECONDS = 1.0
SAVE_SECONDS = 10.0
TICKING_SHARE = SAVING_SHARE = 0.0025  # of the time, which makes both rarer where there are very many features
LAST_SAVE_SECONDS = 2.0


def require_writable(folder: Path, flag: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder, prefix=".").close()
    except OSError as error:
        raise ConfigError(f"can't write in {folder}: {error.strerror}; choose another {flag}") from None


class Recording:
    def __init__(self, catalogue: Catalogue, settings: Settings) -> None:
        self._catalogue, self._settings, self._pace = catalogue, settings, Pace(perf_counter())
        self._recorders: dict[Recorder, tuple[str, weakref.ref[Model]]] = {}
        self._unsaved: dict[str, Profile] = {}
        self._complaints: dict[str, str] = {}
        self._saving = asyncio.Lock()
        self.snapshot: Snapshot = {}
        catalogue.watchers.append(self._attach)

    async def keep_ticking(self) -> None:
        spent = 0.0
        while True:
            await asyncio.sleep(max(TICK_SECONDS, spent / TICKING_SHARE))
            start = thread_time()
            snapshot: Snapshot = {}
            for recorder, name, version in [(m.recorder, m.name, m.version) for m in self._catalogue if m.recorder]:
                recorder.tick(perf_counter())
                if self._settings.feature_metrics:
                    snapshot |= recorder.snapshot(name, version)
            self.snapshot, spent = snapshot, thread_time() - start

    async def keep_saving(self) -> None:
        spent = 0.0
        while True:
            await asyncio.sleep(max(SAVE_SECONDS, spent / SAVING_SHARE))
            spent = await self._save()

    async def finish(self) -> None:
        """A disk that hangs must not keep the process from ending."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._save(), LAST_SAVE_SECONDS)

    def _attach(self) -> None:
        for model in self._catalogue:
            if model.recorder is None:
                model.recorder = Recorder(model.signature, self._pace)
                self._recorders[model.recorder] = model.name, weakref.ref(model)

    async def _save(self) -> float:
        """Returns the CPU seconds that it took."""
        async with self._saving:
            start = thread_time()
            found = [(name, recorder.take()) for recorder, (name, _) in self._recorders.items()]
            # A version that was replaced may still be answering, so its recorder stays for as long as it does.
            self._recorders = {recorder: held for recorder, held in self._recorders.items() if held[1]()}
            spent, folder = thread_time() - start, self._settings.profile_dir
            return spent + (await asyncio.to_thread(self._write, folder, found) if folder else 0.0)

    def _write(self, folder: Path, found: list[tuple[str, Profile | None]]) -> float:
        start = thread_time()
        for name, profile in found:
            if profile:
                self._unsaved[name] = merge(self._unsaved[name], profile) if name in self._unsaved else profile
        for name in list(self._unsaved):
            try:
                add_to_file(folder / f"{name}{PROFILE_SUFFIX}", self._unsaved[name])
            except ConfigError as error:
                if self._complaints.get(name) != str(error):
                    log.error("%s; it stays as it is, and new traffic is held in memory until it can be added", error)
                self._complaints[name] = str(error)
            else:
                del self._unsaved[name]
                self._complaints.pop(name, None)
        return thread_time() - start
