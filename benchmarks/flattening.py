"""Request bodies into the flat arrays of one batch, as a peer's author would write it with speed in mind."""

from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np

from benchmarks.workloads import DENSE, DENSE_WIDTH, SPARSE, Document, Shape


class Flat(NamedTuple):
    dense: np.ndarray  # (rows, DENSE_WIDTH)
    values: np.ndarray  # (ids,), key by key
    lengths: np.ndarray  # (keys * rows,)


def is_json(body: bytes) -> bool:
    return body.startswith(b"{")


def content_type(body: bytes) -> str:
    return "application/json" if is_json(body) else "application/msgpack"


def parse(body: bytes) -> Document:
    return (msgspec.json if is_json(body) else msgspec.msgpack).decode(body)


def row_count(document: Document) -> int:
    return len(document.get("instances") or _column(next(iter(document["inputs"].values()))))


def flatten(keys: tuple[str, ...], documents: list[Document]) -> Flat:
    """The documents are all by row, or all by column. A KeyedJaggedTensor comes alone, with its keys in order."""
    if sparse := documents[0].get("inputs", {}).get(SPARSE):
        dense = np.array(documents[0]["inputs"][DENSE], np.float32)
        return Flat(dense, np.array(sparse["values"], np.int64), np.array(sparse["lengths"], np.int32))
    return (_by_row if "instances" in documents[0] else _by_column)(keys, documents)


def columns(shape: Shape, document: Document) -> dict[str, np.ndarray]:
    """A torch-rechub model's inputs. A shared feature is repeated for each row."""
    rows, shared = row_count(document), document.get("shared", {})
    lists = document.get("inputs") or {
        name: [row[name] for row in document["instances"]] for name in document["instances"][0]
    }
    lists = lists | {name: np.repeat([value], rows, axis=0) for name, value in shared.items()}
    names = (*shape.keys, *shape.numbers, *shape.histories)
    return {name: np.array(lists[name], np.float32 if name in shape.numbers else np.int64) for name in names}


def _by_row(keys: tuple[str, ...], documents: list[Document]) -> Flat:
    rows = [row for document in documents for row in document["instances"]]
    bags = [row.get(key, ()) for key in keys for row in rows]
    return Flat(
        np.array([row[DENSE] for row in rows], np.float32),
        np.fromiter(chain.from_iterable(bags), np.int64),
        np.fromiter(map(len, bags), np.int32, len(bags)),
    )


def _by_column(keys: tuple[str, ...], documents: list[Document]) -> Flat:
    counted = [(document, row_count(document)) for document in documents]
    dense = [_expanded(document, DENSE, rows) for document, rows in counted]
    columns = [(_expanded(document, key, rows), rows) for key in keys for document, rows in counted]
    return Flat(
        np.concatenate(dense, dtype=np.float32).reshape(-1, DENSE_WIDTH),
        np.concatenate([ids for ids, _ in columns]),
        np.repeat(np.array([len(ids) // rows for ids, rows in columns], np.int32), [rows for _, rows in columns]),
    )


def _expanded(document: Document, key: str, rows: int) -> np.ndarray:
    return _column(document["inputs"][key]) if key in document["inputs"] else np.tile(document["shared"][key], rows)


def _column(column: Document | list[int]) -> np.ndarray:
    return np.frombuffer(column["data"], column["dtype"]) if isinstance(column, dict) else np.array(column)
