"""The models that are measured, and traffic for them. All of it is seeded, so every process builds the same."""

import random
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

Instances = list[dict[str, Any]]


class Workload(Protocol):
    @property
    def description(self) -> str: ...

    def model(self) -> nn.Module:
        """The eager model. It returns one tensor."""

    def instances(self, rows: int, seed: int) -> Instances:
        """Rows as a request holds them."""

    def arguments(self, instances: Instances) -> tuple[Any, ...]:
        """The same rows as the eager model takes them."""


@dataclass(frozen=True)
class Criteo:
    table_rows: int = 100_000
    keys: tuple[str, ...] = tuple(f"cat_{i}" for i in range(26))

    @property
    def description(self) -> str:
        return f"TorchRec's DLRM, Criteo-shaped: {len(self.keys)} tables of {self.table_rows:,} x 16, one id for each"

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        # Tables as wide-ranging as trained ones, so that a wrong lookup shows in the score.
        tables = [
            EmbeddingBagConfig(
                name=f"t_{key}",
                num_embeddings=self.table_rows,
                embedding_dim=16,
                feature_names=[key],
                weight_init_min=-0.5,
                weight_init_max=0.5,
            )
            for key in self.keys
        ]
        return DLRM(
            EmbeddingBagCollection(tables=tables),
            dense_in_features=13,
            dense_arch_layer_sizes=[512, 256, 64, 16],
            over_arch_layer_sizes=[512, 256, 1],
        ).eval()

    def instances(self, rows: int, seed: int) -> Instances:
        draw = random.Random(seed)
        return [
            {"dense_features": [round(draw.random(), 4) for _ in range(13)]}
            | {key: [draw.randrange(self.table_rows)] for key in self.keys}
            for _ in range(rows)
        ]

    def arguments(self, instances: Instances) -> tuple[Tensor, KeyedJaggedTensor]:
        bags = [row[key] for key in self.keys for row in instances]
        return torch.tensor([row["dense_features"] for row in instances]), KeyedJaggedTensor(
            keys=list(self.keys),
            values=torch.tensor([value for bag in bags for value in bag], dtype=torch.int64),
            lengths=torch.tensor([len(bag) for bag in bags], dtype=torch.int32),
        )


WORKLOADS: dict[str, Workload] = {"criteo": Criteo()}
