"""The feed as a peer's author would write it: a dict of keys, ONNX Runtime for the models, and faiss for the index."""

from pathlib import Path

import faiss
import msgspec
import numpy as np

from benchmarks.runtimes import onnx_runtime
from benchmarks.stored import Stored
from benchmarks.workloads import RETRIEVED

BLAS_FROM_QUERIES = 3
BLAS_BLOCK_ITEMS = 4096  # a sixth quicker than faiss's 1,024


class Features(msgspec.Struct):
    history: list[str] = []
    item: list[str] = []


class Request(msgspec.Struct):
    shared: Features
    top_k: int
    inputs: Features | None = None
    exclude: list[str] = []


class Feed:
    """Each step runs once for a whole batch, whose requests have equally many candidates and the same `top_k`."""

    def __init__(self, model: Stored, served: str, threads: int) -> None:
        keys = Path(model.repository, "ranker/1/items.txt").read_text().split()
        self._keys, self._id_of = np.array(keys, object), dict(zip(keys, range(len(keys)), strict=True)).__getitem__
        self._served, self._length = served, model.shape.history_length
        self._decode = msgspec.json.Decoder(Request).decode
        if served != "retrieval":
            self._ranker = onnx_runtime(model.onnx, threads)
        if served != "ranker":
            self._user_tower = onnx_runtime(model.user_tower_onnx, threads)
            self._index = faiss.IndexFlatIP(model.shape.width)
            self._index.add(np.load(model.item_vectors, mmap_mode="r")[1:])  # id 0 is padding
            faiss.omp_set_num_threads(threads)
            faiss.cvar.distance_compute_blas_threshold = BLAS_FROM_QUERIES * model.shape.width
            faiss.cvar.distance_compute_blas_database_bs = BLAS_BLOCK_ITEMS

    def answer(self, bodies: list[bytes]) -> list[bytes]:
        requests = list(map(self._decode, bodies))
        histories, top_k = np.zeros((len(requests), self._length), np.int64), requests[0].top_k
        for row, request in zip(histories, requests, strict=True):
            seen = request.shared.history[-self._length :]
            row[self._length - len(seen) :] = self._ids(seen)
        if self._served == "ranker":
            ids = np.stack([self._ids(request.inputs.item) for request in requests])
        else:
            ids, scores = self._retrieve(requests, histories, top_k if self._served == "retrieval" else RETRIEVED)
        if self._served != "retrieval":
            scores = self._ranker({"history": histories, "item": ids})
            best = np.argsort(-scores, axis=1)[:, :top_k]
            ids, scores = np.take_along_axis(ids, best, 1), np.take_along_axis(scores, best, 1)
        answers = zip(self._keys[ids].tolist(), scores.tolist(), strict=True)
        return [msgspec.json.encode({"items": keys, "outputs": {"output": row}}) for keys, row in answers]

    def _retrieve(self, requests: list[Request], histories: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """It asks for extra items and drops the excluded ones, since a selector would switch off faiss's BLAS path."""
        extra = max(len(request.exclude) for request in requests)
        scores, ids = self._index.search(self._user_tower({"history": histories}), count + extra)
        ids += 1
        excluded = [(row[:, None] == self._ids(r.exclude)).any(1) for row, r in zip(ids, requests, strict=True)]
        kept = np.argsort(excluded, axis=1, kind="stable")[:, :count]
        return np.take_along_axis(ids, kept, 1), np.take_along_axis(scores, kept, 1)

    def _ids(self, keys: list[str]) -> np.ndarray:
        return np.fromiter(map(self._id_of, keys), np.int64, len(keys))
