"""What every peer's worker does with a batch of bodies."""

import gc
import os
from itertools import accumulate, pairwise
from pathlib import Path

import msgspec

from benchmarks.flattening import flatten, parse, row_count
from benchmarks.peers import ENGINE, FOLDER
from benchmarks.store import Stored
from benchmarks.workloads import DENSE, SHAPES, Document

MODEL = Stored(SHAPES[FOLDER.name], FOLDER)


class Eager:
    def __init__(self) -> None:
        import torch

        from benchmarks import models

        # Mapped, so that a peer's workers share their tables as serrate's do.
        self._model = torch.load(MODEL.eager, mmap=True, weights_only=False)
        for weight in self._model.parameters():  # and paged in as serrate's are, or short runs would time the disk
            weight.detach().sum()
        self._scores = models.scores

    def scores(self, documents: list[Document]) -> list[list[float]]:
        return self._scores(self._model, MODEL.shape, documents)


class SerrateEngine:
    """It gets the arrays that the eager model gets, but shared features once."""

    def __init__(self) -> None:
        import serrate

        self._predict = serrate.load(MODEL.archive, device="cpu").predict

    def scores(self, documents: list[Document]) -> list[list[float]]:
        if "shared" in documents[0]:
            return [row for document in documents for row in self._predict(**document)["output"].tolist()]
        dense, values, lengths = flatten(MODEL.shape.keys, documents)
        sparse = {"keys": list(MODEL.shape.keys), "values": values, "lengths": lengths}
        return self._predict(inputs={DENSE: dense, "sparse_features": sparse})["output"].tolist()


class Scorer:
    def __init__(self) -> None:
        self._engine = Eager() if ENGINE == "eager" else SerrateEngine()
        gc.freeze()  # as serrate does: or else collections walk all of torch's objects, in the middle of a batch
        gc.set_threshold(20_000)
        Path.home().joinpath(f"{os.getpid()}.loaded").touch()  # the benchmark waits for one from each worker

    def answer(self, bodies: list[bytes]) -> list[bytes]:
        documents = [parse(body) for body in bodies]
        scores = self._engine.scores(documents)
        bounds = pairwise(accumulate(map(row_count, documents), initial=0))
        return [msgspec.json.encode({"outputs": {"output": scores[start:end]}}) for start, end in bounds]
