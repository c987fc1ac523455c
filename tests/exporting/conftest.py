import numpy as np
import pytest
import torch

from serrate.core.collate import collate
from serrate.core.dense import DenseBlocks
from serrate.core.rows import with_lengths
from tests.exports import load


class Served:
    """An archive, loaded as the server loads it."""

    def __init__(self, path):
        loaded = load(path, device="cpu")
        self.signature, self.engine, self.report = loaded.signature, loaded.engine, loaded.report

    def predict(self, count, columns, weights=None):
        """`columns` has a list of ids for each row of a sparse feature, and a tensor for a dense one."""
        sparse = self.signature.sparse
        bags = [columns[feature.name][row] for row in range(count) for feature in sparse]
        rows = with_lengths(self.signature, np.array([len(bag) for bag in bags], np.int64).reshape(count, len(sparse)))
        rows.values[:] = [value for bag in bags for value in bag]
        if weights:
            rows.weights[:] = [weights(value) for value in rows.values]
        rows.dense = DenseBlocks.of([columns[feature.name].numpy() for feature in self.signature.dense])
        batch = collate([rows], self.signature)
        return batch.split(self.engine.run(self.engine.prepare(batch.rows)))[0]


@pytest.fixture
def serve():
    return Served


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
