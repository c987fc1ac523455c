"""Trains the model behind `serrate serve --demo` on made-up clicks, and exports it.

    python models/demo.py

There are 1,000 items in 10 genres, and an item's genre is its id's last digit. People mostly click on items of the
genre that fills their history, and less on dear ones.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

import serrate

ITEMS, GENRES, WIDTH = 1000, 10, 16
ARCHIVE = Path(__file__).resolve().parents[1] / "service/serrate/demo/model.pt2"


class ClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        items = EmbeddingBagConfig(
            name="catalogue",
            num_embeddings=ITEMS,
            embedding_dim=WIDTH,
            feature_names=["history", "item"],
            pooling=PoolingType.MEAN,
        )
        self.embeddings = EmbeddingBagCollection(tables=[items])
        self.head = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, price: Tensor, ids: KeyedJaggedTensor) -> dict[str, Tensor]:
        """`price` is (rows,), from 0 to 100."""
        pooled = self.embeddings(ids)
        affinity = (pooled["history"] * pooled["item"]).sum(dim=1)
        logit = affinity + self.head(torch.stack([affinity, price / 100], dim=1)).squeeze(1)
        return {"click": logit.sigmoid()}


def made_up_clicks(rows: int) -> tuple[tuple[Tensor, KeyedJaggedTensor], Tensor]:
    """The model's inputs, and whether each row was a click."""

    def items_for(tastes: Tensor, loyalty: float) -> Tensor:
        genres = torch.where(torch.rand(len(tastes)) < loyalty, tastes, torch.randint_like(tastes, GENRES))
        return torch.randint_like(tastes, ITEMS // GENRES) * GENRES + genres

    tastes, lengths, price = torch.randint(GENRES, (rows,)), torch.randint(9, (rows,)), 100 * torch.rand(rows)
    history, item = items_for(tastes.repeat_interleave(lengths), 0.9), items_for(tastes, 0.4)
    ids = KeyedJaggedTensor(
        keys=["history", "item"],
        values=torch.cat([history, item]),
        lengths=torch.cat([lengths, torch.ones_like(lengths)]),
    )
    chance = (4 * (item % GENRES == tastes) - 1 - price / 40).sigmoid()
    return (price, ids), torch.bernoulli(chance)


def main() -> None:
    torch.manual_seed(0)
    model = ClickModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    for step in range(1, 801):
        inputs, clicks = made_up_clicks(2048)
        loss = nn.functional.binary_cross_entropy(model(*inputs)["click"], clicks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 200 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    print("wrote", serrate.export(model, inputs, ARCHIVE))


if __name__ == "__main__":
    main()
