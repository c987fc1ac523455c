"""A folder that keeps what is slow to make: each model's weights and archives, its traffic, and serrate's cache."""

import os
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

from benchmarks.report import progress
from benchmarks.stored import Stored
from benchmarks.workloads import SHAPES, Shape, Workload, workloads_of


class Store:
    def __init__(self, folder: Path, quick: bool) -> None:
        self.folder, self.quick = folder.resolve() / ("quick" if quick else "full"), quick
        self.cache = self.folder / "cache"
        self.cache.mkdir(parents=True, exist_ok=True)
        os.environ["XDG_CACHE_HOME"] = str(self.cache)

    def model(self, name: str) -> Stored:
        return self.custom_model(name, SHAPES[name], workloads_of(name))

    def custom_model(self, name: str, shape: Shape, workloads: Iterable[Workload] = ()) -> Stored:
        stored = Stored(shape.shrunk() if self.quick else shape, self.folder / name)
        facts = stored.read_facts()
        if (missing := [workload for workload in workloads if workload.name not in facts]) or not facts:
            progress(f"exporting {name}")
            _make_apart("archives", stored, missing)
        return stored

    def onnx_model(self, name: str) -> Stored:
        """The model, with its ONNX file for the peers."""
        if not (stored := self.model(name)).flops_file.exists():
            progress(f"converting {name} to ONNX")
            _make_apart("onnx_export", stored)
        return stored


def _make_apart(module: str, *arguments: object) -> None:
    """In another process, so that this one shares no pages of torch with a server whose PSS it reads."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(_make, module, *arguments).result()


def _make(module: str, *arguments: object) -> None:
    import_module(f"benchmarks.{module}").make(*arguments)
