"""What every peer's worker does with a batch of requests."""

import gc
import os
from collections.abc import Callable
from itertools import accumulate, pairwise
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.flattening import parse
from benchmarks.peers import MODEL, SERVED, THREADS
from benchmarks.runtimes import onnx_runtime
from benchmarks.tensors import Layout, Tensors


class Scorer:
    def __init__(self) -> None:
        self._layout, self._run = Layout(MODEL.shape), onnx_runtime(MODEL.onnx, THREADS)
        _report_loaded()

    def score(self, tensors: Tensors) -> np.ndarray:
        return self._run(self._layout.feeds(tensors))

    def answer(self, bodies: list[bytes]) -> list[bytes]:
        documents, layout = [parse(body) for body in bodies], self._layout
        if len(documents) > 1 and layout.merges(documents[0]):
            merged = self.score(layout.stack(documents)).tolist()
            bounds = pairwise(accumulate((len(document["instances"]) for document in documents), initial=0))
            scores = [merged[start:end] for start, end in bounds]
        else:
            scores = [self.score(layout.stack([document])).tolist() for document in documents]
        return [msgspec.json.encode({"outputs": {"output": own}}) for own in scores]


def load_answerer() -> Callable[[list[bytes]], list[bytes]]:
    """The function from a batch's bodies to its answers."""
    if not SERVED:
        return Scorer().answer
    from benchmarks.peers.feed import Feed  # late, so that only the feed pays for faiss

    feed = Feed(MODEL, SERVED, THREADS)
    _report_loaded()
    return feed.answer


def _report_loaded() -> None:
    gc.freeze()  # as serrate does: or else collections walk every module's objects, in the middle of a batch
    gc.set_threshold(20_000)
    Path.home().joinpath(f"{os.getpid()}.loaded").touch()  # the benchmark waits for one from each worker
