"""A folder that keeps what is slow to make: each model's weights and archives, its traffic, and serrate's cache."""

import json
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.report import progress
from benchmarks.workloads import SHAPES, Shape, Workload


@dataclass(frozen=True)
class Stored:
    """One model's files."""

    shape: Shape
    folder: Path

    @property
    def archive(self) -> Path:
        return self.folder / "model.pt2"

    @property
    def plain_archive(self) -> Path:
        return self.folder / "plain.pt2"

    @property
    def eager(self) -> Path:
        return self.folder / "eager.pt"

    @cached_property
    def facts(self) -> dict[str, Any]:
        """`weight_bytes`, and for each workload its `expected` scores and a request's `flops` and `table_bytes`."""
        return json.loads((self.folder / "facts.json").read_text())

    def bodies_file(self, workload: Workload) -> Path:
        """Each body follows a line that gives its length."""
        return self.folder / f"{workload.name}.bodies"

    def write_bodies(self, workload: Workload, bodies: list[bytes]) -> Path:
        self.bodies_file(workload).write_bytes(b"".join(b"%d\n%b" % (len(body), body) for body in bodies))
        return self.bodies_file(workload)

    def bodies(self, workload: Workload) -> list[bytes]:
        with self.bodies_file(workload).open("rb") as file:
            return [file.read(int(line)) for line in file]


class Store:
    def __init__(self, folder: Path, quick: bool, compiled: bool) -> None:
        self.folder, self.quick = folder.resolve() / ("quick" if quick else "full"), quick
        self.cache = self.folder / "cache"
        self.cache.mkdir(parents=True, exist_ok=True)
        os.environ["XDG_CACHE_HOME"] = str(self.cache)
        self._compiled = compiled
        if not compiled:
            os.environ["SERRATE_COMPILE"] = "false"

    def model(self, name: str) -> Stored:
        """Made in another process, so that this one shares no pages of torch with a server whose PSS it reads."""
        stored = Stored(SHAPES[name].shrunk() if self.quick else SHAPES[name], self.folder / name)
        if not (stored.folder / "facts.json").exists():
            progress(f"exporting {name}")
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(_make, stored).result()
        return stored

    def served_model(self, name: str) -> Stored:
        """The same, with serrate's compiled engine in the cache."""
        stored, serrate = self.model(name), [sys.executable, "-m", "serrate", "compile"]
        if self._compiled and subprocess.run([*serrate, "--help"], capture_output=True).returncode == 0:
            progress(f"compiling {name}")
            subprocess.run([*serrate, stored.archive], stdout=sys.stderr)  # a failure costs speed only
        return stored


def _make(stored: Stored) -> None:
    from benchmarks.archives import make

    make(stored)
