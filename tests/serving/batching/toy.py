"""A NumPy engine that is as strict about shapes as an export, and rows for it."""

import asyncio
import math
from dataclasses import dataclass

import numpy as np

from serrate.core.collate import ids_in
from serrate.core.dense import DenseBlocks
from serrate.core.report import Report
from serrate.core.rows import Column, Rows, with_lengths
from serrate.core.signature import DenseFeature, Output, Shapes, Signature, SparseFeature

REPORT = Report("cpu", "plain", "it is a toy", (), 1234, "2.0", ())


def toy_signature(min_length=0, **shapes):
    return Signature(
        (
            SparseFeature("history", 100, weighted=True, pooled_once=True),
            SparseFeature("items", 100, min_length=min_length),
        ),
        (DenseFeature("x"),),
        (Output("score"), Output("doubled", jagged=True)),
        Shapes(**shapes),
    )


def toy_rows(signature, count, history=0, items=0, x=0.0):
    """`count` rows, with lists of the given lengths."""
    rows = with_lengths(signature, np.tile([history, items], (count, 1)))
    rows.dense[0][:] = x
    return rows


async def outcome_of(model, request):
    ended = asyncio.get_running_loop().create_future()
    model.submit(request, math.inf, ended.set_result)
    return await ended


def random_rows(signature, rng):
    """Bags in any order, some of them used by several rows and some by none."""
    count = int(rng.choice([0, 1, 1, 2, 3, 7, 40]))
    bags = [int(rng.choice([1, 2, count + 1])) for _ in signature.sparse]
    features = rng.permutation(np.repeat(np.arange(len(bags)), bags))
    least = np.array([feature.min_length for feature in signature.sparse])[features]
    lengths = least + rng.integers(0, rng.choice([1, 4]), len(features))
    index = np.stack([rng.choice(np.flatnonzero(features == f), count) for f in range(len(bags))], axis=1)
    values, weights = rng.integers(1, 100, lengths.sum()), rng.integers(1, 5, lengths.sum()).astype(np.float32)
    return Rows(
        values, weights, lengths, features, index, DenseBlocks.of([rng.integers(0, 9, count).astype(np.float32)])
    )


def toy_scores(rows):
    """The model itself, row by row. Its numbers are whole, so they compare exactly, and an id of 0 counts too."""
    ends = np.cumsum(rows.lengths)
    bags = [slice(end - length, end) for end, length in zip(ends, rows.lengths, strict=True)]
    score, doubled = [], []
    for (history, items), x in zip(rows.index, rows.dense[0], strict=True):
        pooled = ((rows.values[bags[history]] + 1) * rows.weights[bags[history]]).sum()
        score.append(float(pooled + 1000 * (rows.values[bags[items]] + 1).sum() + x))
        doubled.append((2 * rows.values[bags[items]]).tolist())
    return {"score": score, "doubled": doubled}


def as_lists(scores):
    doubled = scores["doubled"]
    ends = np.cumsum(doubled.lengths)
    assert doubled.lengths.sum() == len(doubled.values)
    lists = [doubled.values[end - length : end].tolist() for end, length in zip(ends, doubled.lengths, strict=True)]
    return {"score": scores["score"].values.tolist(), "doubled": lists}


@dataclass
class ToyStaged:
    rows: Rows
    padding: int = 0
    device_seconds: float = 0.0


class ToyEngine:
    """`before` sees each batch first, and may raise or block."""

    def __init__(self, signature, before=lambda rows: None, in_flight=1, buckets=()):
        self.signature, self.before, self.batches = signature, before, []
        self.in_flight, self.buckets = in_flight, buckets

    def prepare(self, rows):
        shapes = self.signature.shapes
        self.batches.append(len(rows))
        assert shapes.min_rows <= len(rows) <= (shapes.max_rows or np.inf)
        assert all(bound.min <= ids_in(rows, bound) <= (bound.max or np.inf) for bound in shapes.id_counts)
        assert (rows.lengths[rows.index] >= [feature.min_length for feature in self.signature.sparse]).all()
        assert (rows.lengths[rows.index] <= [feature.max_length or np.inf for feature in self.signature.sparse]).all()
        return ToyStaged(rows, next((size - len(rows) for size in self.buckets if size >= len(rows)), 0))

    def run(self, staged):
        self.before(rows := staged.rows)
        scores = toy_scores(rows)
        values = np.array([value for row in scores["doubled"] for value in row], np.float32)
        lengths = np.array([len(row) for row in scores["doubled"]])
        return {"score": Column(np.array(scores["score"], np.float32)), "doubled": Column(values, lengths)}
