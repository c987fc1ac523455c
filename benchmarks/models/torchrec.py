"""The eager TorchRec models. Each takes a dense tensor and a KeyedJaggedTensor, and returns one score a row."""

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

from benchmarks.flattening import flatten
from benchmarks.workloads import DENSE_WIDTH, USER_KEYS, Document, Shape


class TwoTower(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tables = _tables(shape)
        self.item_keys = [key for key in shape.keys if key not in USER_KEYS]
        self.user_tower = _mlp(DENSE_WIDTH + len(USER_KEYS) * shape.width, 512, 256, 64)
        self.item_tower = _mlp(len(self.item_keys) * shape.width, 128, 64)

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        pooled = self.tables(sparse_features)
        user = self.user_tower(torch.cat([dense_features, *(pooled[key] for key in USER_KEYS)], dim=1))
        item = self.item_tower(torch.cat([pooled[key] for key in self.item_keys], dim=1))
        return (user * item).sum(dim=1, keepdim=True)


class Concatenating(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tables = _tables(shape)
        self.over = _mlp(DENSE_WIDTH + len(shape.keys) * shape.width, 128, 64, 1)

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        return self.over(torch.cat([dense_features, self.tables(sparse_features).values()], dim=1))


def build(shape: Shape) -> nn.Module:
    torch.manual_seed(0)
    match shape.name:
        case "dlrm":
            return DLRM(_tables(shape), DENSE_WIDTH, [512, 256, 64, shape.width], [512, 256, 1]).eval()
        case "multi-hot":
            return DLRM(_tables(shape), DENSE_WIDTH, [512, 256, shape.width], [512, 256, 1]).eval()
        case "two-tower":
            return TwoTower(shape).eval()
    return Concatenating(shape).eval()


def arguments(shape: Shape, document: Document) -> tuple[Tensor, KeyedJaggedTensor]:
    dense, values, lengths = map(torch.from_numpy, flatten(shape.keys, [document]))
    return dense, KeyedJaggedTensor(keys=list(shape.keys), values=values, lengths=lengths)


def _tables(shape: Shape) -> EmbeddingBagCollection:
    """As wide-ranging as trained ones, so that a wrong lookup shows in the score."""
    return EmbeddingBagCollection(
        tables=[
            EmbeddingBagConfig(
                name=f"t_{key}",
                num_embeddings=shape.table_rows,
                embedding_dim=shape.width,
                feature_names=[key],
                weight_init_min=-0.5,
                weight_init_max=0.5,
            )
            for key in shape.keys
        ]
    )


def _mlp(*widths: int) -> nn.Module:
    layers = [layer for at in range(1, len(widths)) for layer in (nn.Linear(widths[at - 1], widths[at]), nn.ReLU())]
    return nn.Sequential(*layers[:-1])
