"""The eager models of a shop's feed. Each scores one item for one history in a row, and id 0 is padding."""

import torch
from torch import Tensor, nn

from benchmarks.workloads import BRANDS, Shape


class Retrieval(nn.Module):
    """A transformer layer encodes the history, and a dot product joins it to the item."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.width
        self.items, self.brands = nn.Embedding(shape.table_rows + 1, width, padding_idx=0), nn.Embedding(BRANDS, width)
        self.positions = nn.Parameter(torch.randn(shape.history_length, width))
        self.encoder = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True)
        self.prices = nn.Linear(1, width)

    def user_tower(self, history: Tensor) -> Tensor:
        return self.encoder(self.items(history) + self.positions, src_key_padding_mask=history == 0)[:, -1]

    def item_tower(self, item: Tensor, brand: Tensor, price: Tensor) -> Tensor:
        return 0.1 * (self.items(item) + 0.5 * self.brands(brand) + self.prices(price.unsqueeze(1)))

    def forward(self, history: Tensor, item: Tensor, brand: Tensor, price: Tensor) -> Tensor:
        return (self.user_tower(history) * self.item_tower(item, brand, price)).sum(1)


class Ranker(nn.Module):
    """The item attends to the history, and an MLP scores the two with the item's brand and price."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.items, self.brands = nn.Embedding(shape.table_rows + 1, 32, padding_idx=0), nn.Embedding(BRANDS, 16)
        self.mlp = nn.Sequential(nn.Linear(81, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, history: Tensor, item: Tensor, brand: Tensor, price: Tensor) -> Tensor:
        seen, candidate = self.items(history), self.items(item)
        affinity = (seen @ candidate.unsqueeze(2)).squeeze(2) / 32**0.5
        weights = affinity.masked_fill(history == 0, -1e9).softmax(1)
        interest = (weights.unsqueeze(1) @ seen).squeeze(1)
        features = torch.cat([interest, candidate, self.brands(brand), price.unsqueeze(1)], dim=1)
        return torch.sigmoid(self.mlp(features)).squeeze(1)


def build(shape: Shape) -> nn.ModuleDict:
    torch.manual_seed(0)
    return nn.ModuleDict({"retrieval": Retrieval(shape), "ranker": Ranker(shape)}).eval()
