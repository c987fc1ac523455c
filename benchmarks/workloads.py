"""The shapes of the models that are measured, and seeded traffic for them. It knows no torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.random import Generator

Document = dict[str, Any]
DENSE, DENSE_WIDTH, SPARSE = "dense_features", 13, "sparse_features"
BRANDS, SEEN, RETRIEVED, SHOWN = 1000, 23, 200, 20
USER_KEYS, ITEM_KEYS = ("history", "user"), ("item", "category")
MLPERF_LENGTHS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)


@dataclass(frozen=True)
class Shape:
    """A model's features. Each key has a table of `table_rows` x `width`."""

    name: str
    keys: tuple[str, ...]
    table_rows: int
    width: int
    library: Literal["torchrec", "torch-rechub", "feed"] = "torchrec"
    numbers: tuple[str, ...] = ()
    """Dense features of one number each. A TorchRec model has the single `DENSE` instead."""
    histories: tuple[str, ...] = ()
    """Features of `history_length` ids each, padded with zeros in front."""
    history_length: int = 0

    def shrunk(self) -> "Shape":
        return replace(self, table_rows=self.table_rows // 50)


def _keys(count: int) -> tuple[str, ...]:
    return tuple(f"cat_{n}" for n in range(count))


def _criteo(name: str) -> Shape:
    return Shape(name, _keys(26), 50_000, 16, "torch-rechub", tuple(f"int_{n}" for n in range(DENSE_WIDTH)))


def _sequential(name: str, width: int, histories: tuple[str, ...], length: int) -> Shape:
    return Shape(name, ("user", *ITEM_KEYS), 50_000, width, "torch-rechub", (), histories, length)


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("dlrm", _keys(26), 100_000, 16),
        Shape("two-tower", (*USER_KEYS, *ITEM_KEYS), 100_000, 64),
        Shape("multi-hot", _keys(26), 150_000, 128),
        Shape("wide", _keys(300), 10_000, 16),
        Shape("narrow", _keys(30), 10_000, 16),
        _criteo("deepfm"),
        _criteo("dcnv2"),
        _criteo("autoint"),
        _criteo("mmoe"),
        _sequential("din", 32, ("item_history", "category_history"), 50),
        _sequential("bst", 32, ("item_history", "category_history"), 50),
        _sequential("hstu", 64, ("item_history",), 200),
        Shape("feed", ("item", "brand"), 300_000, 64, "feed", ("price",), ("history",), 50),
    )
}


def uniform(shape: Shape, rows: int, draw: Generator, length: int = 1) -> Document:
    ids = draw.integers(shape.table_rows, size=(rows, len(shape.keys), length)).tolist()
    return {"instances": [{DENSE: _dense(draw)} | dict(zip(shape.keys, bags, strict=True)) for bags in ids]}


def packed(shape: Shape, rows: int, draw: Generator) -> Document:
    columns = {key: draw.integers(shape.table_rows, size=rows) for key in shape.keys}
    columns[DENSE] = draw.random((rows, DENSE_WIDTH), np.float32)
    return {"inputs": {key: {"dtype": array.dtype.name, "data": array.tobytes()} for key, array in columns.items()}}


def keyed_jagged(shape: Shape, rows: int, draw: Generator) -> Document:
    values = draw.integers(shape.table_rows, size=rows * len(shape.keys)).tolist()
    sparse = {"keys": shape.keys, "values": values, "lengths": [1] * len(values)}
    return {"inputs": {DENSE: [_dense(draw) for _ in range(rows)], SPARSE: sparse}}


def candidates(shape: Shape, rows: int, draw: Generator) -> Document:
    def ids(count: int) -> list[int]:
        return draw.integers(shape.table_rows, size=count).tolist()

    return {
        "shared": {DENSE: _dense(draw), "history": ids(200), "user": ids(1)},
        "inputs": {"item": ids(rows), "category": ids(rows)},
    }


def skewed(shape: Shape, rows: int, draw: Generator) -> Document:
    """Zipf's law with exponent 1. A prime scatters the popular ids over the table."""
    instances = [{DENSE: _dense(draw)} for _ in range(rows)]
    for key, length in zip(shape.keys, MLPERF_LENGTHS, strict=True):
        ranks = (shape.table_rows ** draw.random((rows, length))).astype(np.int64)
        for row, bag in zip(instances, (ranks * 7919 % shape.table_rows).tolist(), strict=True):
            row[key] = bag
    return {"instances": instances}


def mostly_empty(shape: Shape, rows: int, draw: Generator) -> Document:
    def bags() -> Document:
        present = draw.choice(len(shape.keys), len(shape.keys) // 10, replace=False)
        return {shape.keys[at]: draw.integers(shape.table_rows, size=draw.integers(1, 4)).tolist() for at in present}

    return {"instances": [{DENSE: _dense(draw)} | bags() for _ in range(rows)]}


def fields(shape: Shape, rows: int, draw: Generator) -> Document:
    """For torch-rechub: a lone row, or else columns. A model with histories scores the candidates of one user."""
    columns = {key: draw.integers(1, shape.table_rows, size=rows).tolist() for key in shape.keys}
    columns |= {name: draw.random(rows).round(4).tolist() for name in shape.numbers}
    shared: Document = {}
    if shape.histories:
        padding = int(draw.integers(shape.history_length // 2))
        shared["user"] = columns.pop("user")[0]
        for name in shape.histories:
            shared[name] = [0] * padding + draw.integers(1, shape.table_rows, shape.history_length - padding).tolist()
    if rows == 1:
        return {"instances": [shared | {name: column[0] for name, column in columns.items()}]}
    return {"inputs": columns} | ({"shared": shared} if shared else {})


def item_key(id: int) -> str:
    """An odd factor scatters the ids, and keeps them distinct."""
    return f"sku-{id * 2654435761 % 2**32:08x}"


def stored_candidates(shape: Shape, rows: int, draw: Generator) -> Document:
    user = {"history": _item_keys(shape, SEEN, draw)}
    return {"shared": user, "inputs": {"item": _item_keys(shape, rows, draw)}, "top_k": SHOWN}


def retrieval(shape: Shape, rows: int, draw: Generator) -> Document:
    return whole_feed(shape, rows, draw) | {"items": "all", "top_k": rows}


def whole_feed(shape: Shape, _: int, draw: Generator) -> Document:
    history = _item_keys(shape, SEEN, draw)
    return {"shared": {"history": history}, "exclude": history, "top_k": SHOWN}


def _item_keys(shape: Shape, count: int, draw: Generator) -> list[str]:
    return [item_key(1 + at) for at in draw.choice(shape.table_rows, count, replace=False).tolist()]


def _dense(draw: Generator) -> list[float]:
    return draw.random(DENSE_WIDTH).round(4).tolist()


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    model: str
    traffic: Callable[[Shape, int, Generator], Document]
    rows: int
    connections: int = 8
    bodies: int = 400
    """Enough that the lookups reach all over the tables, not just a few cached rows."""
    served: str | None = None
    """Which model of a repository is asked. Otherwise the server has only one."""

    def body(self, shape: Shape, draw: Generator) -> bytes:
        return (msgspec.msgpack if self.traffic is packed else msgspec.json).encode(
            self.traffic(shape, self.rows, draw)
        )


def _one_and_many(model: str, title: str, many: str) -> tuple[Workload, Workload]:
    return (
        Workload(f"{model}-1", f"{title}, one row in JSON", model, fields, 1, 64, 5000),
        Workload(f"{model}-200", f"{title}, {many} as JSON columns", model, fields, 200),
    )


def _feed(name: str, description: str, traffic: Callable[[Shape, int, Generator], Document], served: str) -> Workload:
    return Workload(
        name, f"For a history of {SEEN} strings, {description}", "feed", traffic, RETRIEVED, 64, 2000, served
    )


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("point", "A Criteo-shaped DLRM, one row in JSON", "dlrm", uniform, 1, 64, 10_000),
        Workload("ranking", "The DLRM, 100 rows in JSON", "dlrm", uniform, 100),
        Workload("packed", "The DLRM, 100 rows as packed msgpack columns", "dlrm", packed, 100),
        Workload("kjt", "The DLRM, 100 rows as a KeyedJaggedTensor in JSON", "dlrm", keyed_jagged, 100),
        Workload("shared", "Two towers, a history of 200 ids, 500 candidates", "two-tower", candidates, 500),
        Workload("multi-hot", "A DLRM of width 128, 32 rows of 214 skewed ids", "multi-hot", skewed, 32),
        Workload("wide", "An MLP over 300 features, 32 rows that fill a tenth", "wide", mostly_empty, 32),
        *_one_and_many("deepfm", "DeepFM", "200 rows"),
        *_one_and_many("dcnv2", "DCNv2", "200 rows"),
        *_one_and_many("autoint", "AutoInt", "200 rows"),
        *_one_and_many("mmoe", "MMoE with two tasks", "200 rows"),
        *_one_and_many("din", "DIN over histories of 50", "one user and 200 candidates"),
        *_one_and_many("bst", "BST over histories of 50", "one user and 200 candidates"),
        *_one_and_many("hstu", "An HSTU ranker over a history of 200", "one user and 200 candidates"),
        _feed("rank-stored", "the top 20 of 200 stored items, sent as string keys", stored_candidates, "ranker"),
        _feed("retrieve", "the top 200 of 300,000 items of width 64, less the history", retrieval, "retrieval"),
        _feed("feed", "that retrieval and then that ranking, in one call", whole_feed, "feed"),
    )
}


def workloads_of(model: str) -> list[Workload]:
    return [workload for workload in WORKLOADS.values() if workload.model == model]
