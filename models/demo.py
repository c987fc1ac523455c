"""Trains the models behind `serrate serve --demo` on made-up clicks, and writes them with their items and pipeline.

    python models/demo.py [--keep-ranker]

There are 1,000 items in 10 genres, and an item's genre is its id's last digit. People mostly click on items of the
genre that fills their history, and less on dear ones. The pipeline `feed` finds items with the model `retrieval`, which
knows no price, and ranks those with the model `demo`.
"""

import argparse
import csv
import random
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

import serrate

ITEMS, GENRES, WIDTH = 1000, 10, 16
ARCHIVE = Path(__file__).resolve().parents[1] / "service/serrate/demo/model.pt2"
REPOSITORY = ARCHIVE.with_name("models")
GENRE_NAMES = ("art", "comics", "cooking", "crime", "fantasy", "history", "poetry", "romance", "science", "travel")
ITEMS_RULES = 'format = 1\n\n[items]\nkey = "item"\nfile = "items.csv"\nattributes = [{}]\n'
TOML_FILES = {
    "demo.toml": ITEMS_RULES.format('"genre", "in_stock"'),
    "retrieval.toml": ITEMS_RULES.format('"genre", "in_stock", "price"'),
    "feed/pipeline.toml": 'format = 1\n\n[[stage]]\nmodel = "retrieval"\ntop_k = 100\n\n[[stage]]\nmodel = "demo"\n',
}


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


class RetrievalModel(nn.Module):
    """Two towers that share a table."""

    def __init__(self) -> None:
        super().__init__()
        self.embeddings = ClickModel().embeddings

    def forward(self, ids: KeyedJaggedTensor) -> dict[str, Tensor]:
        pooled = self.embeddings(ids)
        return {"affinity": (pooled["history"] * pooled["item"]).sum(dim=1)}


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


def train(
    model: nn.Module, chance_of: Callable[[Tensor, KeyedJaggedTensor], Tensor]
) -> tuple[Tensor, KeyedJaggedTensor]:
    """`chance_of` gives the model's chance of a click in each row. Returns the last batch's inputs."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    for step in range(1, 801):
        inputs, clicks = made_up_clicks(2048)
        loss = nn.functional.binary_cross_entropy(chance_of(*inputs), clicks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 200 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    return inputs


def write_ranker() -> None:
    torch.manual_seed(0)
    model = ClickModel()
    inputs = train(model, lambda price, ids: model(price, ids)["click"])
    print("wrote", serrate.export(model, inputs, ARCHIVE))


def write_feed() -> None:
    """A folder of models, in which the ranker is a link to `ARCHIVE`."""
    torch.manual_seed(0)
    model, rng = RetrievalModel(), random.Random(0)
    _, ids = train(model, lambda _, ids: model(ids)["affinity"].sigmoid())
    (REPOSITORY / "feed").mkdir(parents=True, exist_ok=True)
    serrate.export(model, (ids,), REPOSITORY / "retrieval.pt2")
    (REPOSITORY / "demo.pt2").unlink(missing_ok=True)
    (REPOSITORY / "demo.pt2").symlink_to(Path("..", ARCHIVE.name))
    for name, text in TOML_FILES.items():
        (REPOSITORY / name).write_text(text)
    with (REPOSITORY / "items.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["item", "price", "genre", "in_stock"])
        for item in range(ITEMS):
            writer.writerow([item, rng.randrange(1, 100), GENRE_NAMES[item % GENRES], str(rng.random() < 0.8).lower()])
    print("wrote", REPOSITORY)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains and writes the models of `serrate serve --demo`.")
    parser.add_argument("--keep-ranker", action="store_true", help="leave the model `demo` as it is")
    if not parser.parse_args().keep_ranker:
        write_ranker()
    write_feed()


if __name__ == "__main__":
    main()
