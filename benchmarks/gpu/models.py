"""A DLRM and a DIN in plain torch, and batches for them."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from serrate.core.rows import Array

MULTI_HOT = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)  # as MLPerf's DLRM-v2


class Model(nn.Module):
    """A batch is a few joined arrays, so that torch needs as few copies to the device as it can."""

    def batch(self, rng: np.random.Generator, rows: int) -> list[Array]:
        raise NotImplementedError

    def arguments(self, *batch: Tensor) -> dict[str, Tensor]:
        """What `forward` takes. They are views of the batch."""
        raise NotImplementedError

    def request(self, *batch: Array) -> dict[str, Any]:
        """The same, as a request's `inputs`."""
        return {name: each.numpy() for name, each in self.arguments(*map(torch.from_numpy, batch)).items()}

    def score(self, *batch: Tensor) -> Tensor:
        scores: Tensor = self(self.arguments(*batch))
        return scores

    def export(self, path: Path) -> Path:
        batch = map(torch.from_numpy, self.batch(np.random.default_rng(0), 5))
        example = {name: each.clone() for name, each in self.arguments(*batch).items()}
        shapes = ({name: {0: Dim.AUTO} for name in example},)
        torch.export.save(torch.export.export(self, (example,), dynamic_shapes=shapes, strict=False), path)
        return path


class Bags(Model):
    """A table for each list of `lengths` ids. It scores a row by the sum of its pooled vectors, and little else."""

    def __init__(self, lengths: tuple[int, ...], ids: int, width: int) -> None:
        super().__init__()
        self.lengths, self.ids, self.width = lengths, ids, width
        self.names = [f"list{at}" for at in range(len(lengths))]
        tables = [torch.empty(ids, width).uniform_(-(length**-0.5), length**-0.5) for length in lengths]
        self.bags = nn.ModuleList(nn.EmbeddingBag.from_pretrained(table, mode="sum") for table in tables)

    def forward(self, features: dict[str, Tensor]) -> Tensor:
        return torch.cat(self.pooled(features), 1).sum(1)

    def pooled(self, features: dict[str, Tensor]) -> list[Tensor]:
        return [self.bags[at](features[f + "_values"], features[f + "_offsets"]) for at, f in enumerate(self.names)]

    def batch(self, rng: np.random.Generator, rows: int) -> list[Array]:
        """The ids, list after list, and (lists, rows) offsets."""
        return [rng.integers(0, self.ids, rows * sum(self.lengths)), np.outer(self.lengths, np.arange(rows))]

    def arguments(self, *batch: Tensor) -> dict[str, Tensor]:
        values, offsets, start, found = batch[0], batch[1], 0, {}
        for at, name in enumerate(self.names):
            end = start + self.lengths[at] * offsets.shape[1]
            found[name + "_values"], found[name + "_offsets"], start = values[start:end], offsets[at], end
        return found

    def request(self, *batch: Array) -> dict[str, Any]:
        found = super().request(*batch)
        for name, length in zip(self.names, self.lengths, strict=True):
            lengths = np.full_like(found.pop(f"{name}_offsets"), length)
            found[name] = {"values": found.pop(f"{name}_values"), "lengths": lengths}
        return found


class Dlrm(Bags):
    def __init__(self, lengths: tuple[int, ...], ids: int, width: int) -> None:
        super().__init__(lengths, ids, width)
        count = len(lengths) + 1
        first, second = torch.triu_indices(count, count, 1)
        self.register_buffer("pairs", first * count + second)
        self.bottom = nn.Sequential(*_layers(13, 512, 256, 64, width), nn.ReLU())
        self.top = nn.Sequential(*_layers(width + len(first), 512, 256, 1))

    def forward(self, features: dict[str, Tensor]) -> Tensor:
        dense = self.bottom(features["dense"])
        vectors = torch.stack([dense, *self.pooled(features)], 1)
        products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([dense, products], 1)).squeeze(1).sigmoid()

    def batch(self, rng: np.random.Generator, rows: int) -> list[Array]:
        return [*super().batch(rng, rows), rng.random((rows, 13), np.float32)]

    def arguments(self, *batch: Tensor) -> dict[str, Tensor]:
        return {**Bags.arguments(self, *batch), "dense": batch[2]}


class Din(Model):
    """A candidate's attention over a history that is padded with 0. No two rows share a history."""

    def __init__(self, ids: int, width: int = 32, length: int = 50) -> None:
        super().__init__()
        self.ids, self.length = ids, length
        self.items, self.users = nn.Embedding(ids, width), nn.Embedding(ids, width)
        self.attention = nn.Sequential(*_layers(4 * width, 80, 40, 1))
        self.top = nn.Sequential(*_layers(3 * width, 256, 128, 1))

    def forward(self, features: dict[str, Tensor]) -> Tensor:
        history, item = self.items(features["history"]), self.items(features["item"])
        query = item.unsqueeze(1).expand_as(history)
        weights = self.attention(torch.cat([query, history, query - history, query * history], 2)).squeeze(2)
        weights = weights.masked_fill(features["history"] == 0, -1e9).softmax(1)
        interest = (weights.unsqueeze(2) * history).sum(1)
        return self.top(torch.cat([self.users(features["user"]), item, interest], 1)).squeeze(1).sigmoid()

    def batch(self, rng: np.random.Generator, rows: int) -> list[Array]:
        """(rows, 2 + length): the user, the item and the history."""
        ids = rng.integers(1, self.ids, (rows, 2 + self.length))
        return [ids * (np.arange(2 + self.length) < 2 + rng.integers(1, self.length + 1, (rows, 1)))]

    def arguments(self, *batch: Tensor) -> dict[str, Tensor]:
        return {"user": batch[0][:, 0], "item": batch[0][:, 1], "history": batch[0][:, 2:]}


def make(name: str, quick: bool) -> Model:
    """With the same weights in every process."""
    torch.manual_seed(0)
    ids = 1000 if quick else 100_000
    if name == "lookups":  # a gigabyte, so that few reads hit a cache
        return Bags((26,) * 8, 5 * ids // 2, 128)
    model = Din(ids) if name == "din" else Dlrm({"dlrm": (1,) * 26, "dlrm-multi-hot": MULTI_HOT}[name], ids, 16)
    return model.eval().requires_grad_(False)


def _layers(*widths: int) -> list[nn.Module]:
    """Their weights keep the signal's size, so that a wrong vector shows in the score."""
    layers = [nn.Linear(*pair) for pair in pairwise(widths)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    return [each for layer in layers for each in (layer, nn.ReLU())][:-1]
