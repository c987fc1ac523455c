"""Makes the feed's repository of a retrieval model, a ranker and their pipeline, and finds eager's answers."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

import serrate
from benchmarks.stored import Stored
from benchmarks.workloads import BRANDS, RETRIEVED, Document, Shape, Workload, item_key

RULES = """\
[features.history]
vocabulary = "items.txt"
pad = "left"
keep = "last"

[features.item]
vocabulary = "items.txt"

[features.brand]
vocabulary = "brands.txt"

[items]
key = "item"
file = "items.parquet"
"""
PIPELINE = f'[[stage]]\nmodel = "retrieval"\ntop_k = {RETRIEVED}\n\n[[stage]]\nmodel = "ranker"\n'


class Catalogue:
    """The items' features, by id. Id 0 is padding, and no item."""

    def __init__(self, shape: Shape, models: nn.ModuleDict) -> None:
        draw, count = np.random.default_rng(0), shape.table_rows + 1
        self.shape, self.models = shape, models
        self.keys = ["<pad>", *map(item_key, range(1, count))]
        self.brands = torch.from_numpy(draw.integers(BRANDS, size=count))
        self.prices = torch.from_numpy(draw.random(count, np.float32))

    def features(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return ids, self.brands[ids], self.prices[ids]

    @cached_property
    def vectors(self) -> Tensor:
        with torch.no_grad():
            return self.models["retrieval"].item_tower(*self.features(torch.arange(len(self.keys))))

    def export(self, stored: Stored) -> None:
        brands = [f"brand-{number}" for number in range(BRANDS)]
        columns = {"item": self.keys, "brand": np.array(brands)[self.brands], "price": self.prices.numpy()}
        example = (torch.arange(3 * self.shape.history_length).view(3, -1), *self.features(torch.arange(1, 4)))
        for name, model in self.models.items():
            folder = stored.repository / name / "1"
            serrate.export(model, example, folder / "model.pt2")
            (folder / "model.toml").write_text(RULES)
            (folder / "items.txt").write_text("\n".join(self.keys))
            (folder / "brands.txt").write_text("\n".join(brands))
            pq.write_table(pa.table(columns).slice(1), folder / "items.parquet")
        (folder := stored.repository / "feed" / "1").mkdir(parents=True, exist_ok=True)
        (folder / "pipeline.toml").write_text(PIPELINE)

    @torch.no_grad()
    def answer(self, workload: Workload, document: Document) -> dict[str, float]:
        """The best items' keys, with their scores."""
        seen = self._ids(document["shared"]["history"])
        history = nn.functional.pad(seen, (self.shape.history_length - len(seen), 0)).unsqueeze(0)
        if workload.served == "ranker":
            ids = self._ids(document["inputs"]["item"])
        else:
            scores = self.vectors @ self.models["retrieval"].user_tower(history)[0]
            scores[0] = scores[self._ids(document["exclude"])] = -torch.inf
            ids = scores.topk(RETRIEVED).indices
        last = self.models["retrieval" if workload.served == "retrieval" else "ranker"]
        best = last(history.expand(len(ids), -1), *self.features(ids)).topk(document["top_k"])
        return {self.keys[id]: score for id, score in zip(ids[best.indices], best.values.tolist(), strict=True)}

    @cached_property
    def _id_of(self) -> dict[str, int]:
        return {key: id for id, key in enumerate(self.keys)}

    def _ids(self, keys: list[str]) -> Tensor:
        return torch.tensor([self._id_of[key] for key in keys])
