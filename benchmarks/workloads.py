"""The shapes of the models that are measured, and seeded traffic for them. It knows no torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from numpy.random import Generator

Document = dict[str, Any]
DENSE, DENSE_WIDTH = "dense_features", 13
USER_KEYS = ("history", "user")
MLPERF_LENGTHS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)


@dataclass(frozen=True)
class Shape:
    """A model has a table of `table_rows` x `width` for each key."""

    name: str
    keys: tuple[str, ...]
    table_rows: int
    width: int

    def shrunk(self) -> "Shape":
        return replace(self, table_rows=self.table_rows // 50)


def _keys(count: int) -> tuple[str, ...]:
    return tuple(f"cat_{n}" for n in range(count))


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("dlrm", _keys(26), 100_000, 16),
        Shape("two-tower", (*USER_KEYS, "item", "category"), 100_000, 64),
        Shape("multi-hot", _keys(26), 150_000, 128),
        Shape("wide", _keys(300), 10_000, 16),
        Shape("narrow", _keys(30), 10_000, 16),
    )
}


def uniform(shape: Shape, rows: int, draw: Generator, length: int = 1) -> Document:
    ids = draw.integers(shape.table_rows, size=(rows, len(shape.keys), length)).tolist()
    return {"instances": [{DENSE: _dense(draw)} | dict(zip(shape.keys, bags, strict=True)) for bags in ids]}


def packed(shape: Shape, rows: int, draw: Generator) -> Document:
    columns = {key: draw.integers(shape.table_rows, size=rows) for key in shape.keys}
    columns[DENSE] = draw.random((rows, DENSE_WIDTH), np.float32)
    return {"inputs": {key: {"dtype": array.dtype.name, "data": array.tobytes()} for key, array in columns.items()}}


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
    p99_limit_ms: int = 250
    bodies: int = 400
    """Enough that the lookups reach all over the tables, not just a few cached rows."""

    def body(self, shape: Shape, draw: Generator) -> bytes:
        return (msgspec.msgpack if self.traffic is packed else msgspec.json).encode(
            self.traffic(shape, self.rows, draw)
        )


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("point", "A Criteo-shaped DLRM, one row in JSON", "dlrm", uniform, 1, 64, 100, 10_000),
        Workload("ranking", "The DLRM, 100 rows in JSON", "dlrm", uniform, 100),
        Workload("packed", "The DLRM, 100 rows as packed msgpack columns", "dlrm", packed, 100),
        Workload("shared", "Two towers, a history of 200 ids, 500 candidates", "two-tower", candidates, 500),
        Workload("multi-hot", "A DLRM of width 128, 32 rows of 214 skewed ids", "multi-hot", skewed, 32),
        Workload("wide", "An MLP over 300 features, 32 rows that fill a tenth", "wide", mostly_empty, 32),
    )
}
