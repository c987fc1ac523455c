"""Requests into the inputs of the peers' ONNX models, as a peer's author would write it with speed in mind.

`stack` makes a few arrays, which a client can also send to Triton. `feeds` names their parts as the model does.
"""

from itertools import chain
from operator import itemgetter

import numpy as np

from benchmarks.workloads import DENSE, DENSE_WIDTH, ITEM_KEYS, SPARSE, Document, Shape

Tensors = dict[str, np.ndarray]


class Layout:
    """One model's arrays. `ids` is (rows, ids a row) and `dense` is (rows, numbers). A shared feature has one row."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._ids_of = itemgetter(*shape.keys)
        self._numbers_of = itemgetter(*shape.numbers or [DENSE])
        self._positions = {key: at for at, key in enumerate(shape.keys)}

    def merges(self, document: Document) -> bool:
        """Whether requests like this one can be stacked into one batch."""
        return "instances" in document and self._shape.name != "wide"

    def stack(self, documents: list[Document]) -> Tensors:
        if self.merges(documents[0]):
            return self._by_row([row for document in documents for row in document["instances"]])
        (document,) = documents
        return self._scattered(document["instances"]) if "instances" in document else self._by_column(document)

    def feeds(self, tensors: Tensors) -> Tensors:
        shape = self._shape
        if shape.library == "torchrec":
            return tensors
        ids = np.ascontiguousarray(tensors["ids"].T)
        feeds = dict(zip(shape.keys, ids, strict=True))
        if shape.numbers:
            feeds.update(zip(shape.numbers, np.ascontiguousarray(tensors["dense"].T), strict=True))
            return feeds
        rows, histories = ids.shape[1], tensors["histories"]  # (1 or rows, histories, length)
        if shape.name == "hstu":  # its tower runs once for each history that was sent
            return feeds | {"item_history": histories[:, 0], "owner": np.arange(rows) % len(histories)}
        histories = np.repeat(histories.swapaxes(0, 1), rows // len(histories), axis=1)
        return feeds | dict(zip(shape.histories, histories, strict=True))

    def _by_row(self, rows: list[Document]) -> Tensors:
        ids = chain.from_iterable(map(self._ids_of, rows))
        if self._shape.library == "torchrec":  # each key holds a list, of a length that the model knows
            ids = chain.from_iterable(ids)
        tensors = {"ids": np.fromiter(ids, np.int64).reshape(len(rows), -1)}
        if names := self._shape.histories:
            return tensors | {"histories": np.array([[row[name] for name in names] for row in rows], np.int64)}
        return tensors | {"dense": np.array(list(map(self._numbers_of, rows)), np.float32)}

    def _by_column(self, document: Document) -> Tensors:
        shape, inputs, shared = self._shape, document["inputs"], document.get("shared")
        if sparse := inputs.get(SPARSE):
            ids = np.fromiter(sparse["values"], np.int64, len(sparse["values"])).reshape(len(shape.keys), -1)
            return {"ids": ids.T, "dense": np.array(inputs[DENSE], np.float32)}
        if not shared:
            if shape.numbers:
                ids, dense = np.array(self._ids_of(inputs), np.int64), np.array(self._numbers_of(inputs), np.float32)
                return {"ids": ids.T, "dense": dense.T}
            ids = np.frombuffer(b"".join(column["data"] for column in self._ids_of(inputs)), np.int64)
            dense = np.frombuffer(inputs[DENSE]["data"], np.float32).reshape(-1, DENSE_WIDTH)
            return {"ids": ids.reshape(len(shape.keys), -1).T, "dense": dense}
        items = [inputs[key] for key in ITEM_KEYS]
        if shape.histories:
            ids = np.array([[shared["user"]] * len(items[0]), *items], np.int64)
            return {"ids": ids.T, "histories": np.array([[shared[name] for name in shape.histories]], np.int64)}
        user = {key: np.array([shared[key]], np.int64) for key in ("history", "user")}
        return user | {"dense": np.array([shared[DENSE]], np.float32), "ids": np.array(items, np.int64).T}

    def _scattered(self, rows: list[Document]) -> Tensors:
        """For bags that are mostly empty: each id in one table of all keys, and the (row, key) that it is added to."""
        positions, keys = self._positions, len(self._positions)
        slots = [at * keys + positions[key] for at, row in enumerate(rows) for key in row if key != DENSE]
        bags = [bag for row in rows for key, bag in row.items() if key != DENSE]
        slots = np.repeat(slots, list(map(len, bags)))
        ids = np.fromiter(chain.from_iterable(bags), np.int64) + slots % keys * self._shape.table_rows
        return {"ids": ids, "slots": slots, "dense": np.array([row[DENSE] for row in rows], np.float32)}
