"""Gives an engine a compiled graph: from the cache, or once a background process has built it."""

import fcntl
import logging
import os
import shutil
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from serrate.config import Settings
from serrate.engine.compiled import library_path, load_library
from serrate.engine.program import Function
from serrate.engine.tables import default_cache_dir
from serrate.errors import LoadError
from serrate.host import usable_memory
from serrate.loading.load import NOT_BY_ROW, Loaded
from serrate.loading.racing import race

log = logging.getLogger(__name__)

COMPILING = "compiling"
_MEMORY_NEEDED = 2.5e9  # for the compiler, beside the model
_START_AFTER_SECONDS = 5.0  # so that a server which is only being tried out starts no compiler
_LONGEST_CALL_SECONDS = 0.005  # compiled code holds the GIL, and with it the event loop
_CLEAR_GAIN = 0.97


class Compilation:
    def __init__(self, archive: Path, loaded: Loaded, settings: Settings) -> None:
        self._archive, self._engine, self._settings = archive, weakref.ref(loaded.eager), settings
        self._serving = weakref.ref(loaded.engine)
        self._probe, self._cache_dir = loaded.probe, settings.cache_dir or default_cache_dir()
        self._device, self._weight_bytes = loaded.eager.device, loaded.report.weight_bytes
        self.path = None
        """Where the compiled code is or would be; None for a graph that can't be compiled."""
        if loaded.by_row:
            self.path = library_path(loaded.program, loaded.signature, self._device, self._cache_dir)

    def obstacle(self) -> str | None:
        """Why there will be no compiled code."""
        if self._settings.shards:
            return "its tables are sharded, and a call to them takes far longer than compiling would save"
        if self.path is None:
            return NOT_BY_ROW
        if self.path.exists():
            return None
        if not shutil.which(os.environ.get("CXX", "g++")):
            return "there is no C++ compiler (g++, or the one that CXX names)"
        if usable_memory() - self._weight_bytes < _MEMORY_NEEDED:
            return "there is too little memory beside the model; run serrate compile elsewhere"
        return None

    def start(self, on_done: Callable[[str], None]) -> str:
        """Returns how things stand. If that is `COMPILING`, another thread calls `on_done` later."""

        def finish() -> None:
            time.sleep(_START_AFTER_SECONDS)
            on_done(self._attempt())

        if obstacle := self.obstacle():
            return f"no: {obstacle}"
        if self.path and self.path.exists():
            return self._attempt()
        threading.Thread(target=finish, name="serrate-compile", daemon=True).start()
        return COMPILING

    def build(self, niceness: int = 0) -> None:
        """Blocks until the code is in the cache, whichever process compiles it. Raises `LoadError`."""
        assert self.path is not None
        self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (self.path.parent / "lock").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            if self.path.exists() or not self._engine():
                return
            for leftover in self.path.parent.glob("building-*"):  # of a compiler that was killed
                shutil.rmtree(leftover, ignore_errors=True)
            words = [self._archive, self._device, torch.get_num_threads(), self._cache_dir, *self._settings.import_]
            command = [sys.executable, "-P", "-m", "serrate.loading.compiler", *map(str, words)]
            pipe = subprocess.PIPE  # it ends once its input closes, and so with this process
            with subprocess.Popen(
                command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=pipe, process_group=0, text=True
            ) as child:
                with suppress(OSError):
                    os.setpriority(os.PRIO_PGRP, child.pid, niceness)
                assert child.stderr is not None
                said = child.stderr.read().strip().rpartition("\n")[2]
                child.wait()
        if not self.path.exists():
            raise LoadError(f"compiling failed: {said[:300] or f'the compiler ended with status {child.returncode}'}")

    def adopt(self) -> str:
        """Use the code for the batch sizes at which it agrees with the eager graph, and is the quickest."""
        engine, serving = self._engine(), self._serving()
        if engine is None or serving is None or self.path is None:
            return "no: the model has been unloaded"
        function = load_library(self.path, self._device)
        eager, compiled = engine.using(engine.function), engine.using(function)
        counts = sorted({self._probe.signature.shapes.nearest(3 << power >> 1) for power in range(10)})
        samples = [self._probe.sample(count, longest=2, positive=True) for count in counts]
        if not self._probe.agree(eager, compiled, samples) or not self._probe.agree(eager, compiled):
            raise LoadError("the compiled graph gave other scores")
        faster: dict[int, Function] = {}
        for rows in samples:
            # On a GPU the engine that serves has buffers of its own, so only its twin may run beside it.
            plain, quick = race([eager if serving is engine else serving, compiled], rows, self._device.type == "cpu")
            if quick > _LONGEST_CALL_SECONDS:
                break
            if quick < plain * _CLEAR_GAIN:
                faster[len(rows).bit_length()] = function
        engine.faster = faster | engine.faster
        sizes = ", ".join("1" if bits == 1 else f"{1 << bits - 1}-{(1 << bits) - 1}" for bits in faster)
        return f"for batches of {sizes} rows" if faster else "no: it measured no faster"

    def _attempt(self) -> str:
        try:
            if self.path and not self.path.exists():
                self.build(niceness=19)
            return self.adopt()
        except Exception as error:  # whatever it is, it costs only speed
            log.warning("%s runs uncompiled: %s", self._archive, error)
            return f"no: {error}"
