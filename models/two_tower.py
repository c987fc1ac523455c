"""Trains a two-tower retrieval model on made-up purchases, and exports it. It is plain torch, with no TorchRec.

    python models/two_tower.py

There are 2,000 items on 100 shelves, and an item's shelf is its id's last two digits. People keep to one shelf, mostly.
"""

import argparse
import shlex
from pathlib import Path

import torch
from torch import Tensor, nn

import serrate

ITEMS, SHELVES, WIDTH = 2000, 100, 32


def tower() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, WIDTH))


class TwoTower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bought, self.items = nn.EmbeddingBag(ITEMS, WIDTH, mode="mean"), nn.Embedding(ITEMS, WIDTH)
        self.user_tower, self.item_tower = tower(), tower()
        for table in (self.bought, self.items):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, bought_values: Tensor, bought_offsets: Tensor, item: Tensor) -> dict[str, Tensor]:
        """The first two are served as one list feature, `bought`. The offsets and `item` are (rows,)."""
        user_vector = self.user_tower(self.bought(bought_values, bought_offsets))  # (rows, WIDTH)
        item_vector = self.item_tower(self.items(item))  # (rows, WIDTH)
        return {"score": (user_vector * item_vector).sum(dim=1), "user_vector": user_vector, "item_vector": item_vector}


def made_up_purchases(rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """What each person has bought, and the item that they buy next."""

    def items_from(shelves: Tensor) -> Tensor:
        shelves = torch.where(torch.rand(len(shelves)) < 0.9, shelves, torch.randint_like(shelves, SHELVES))
        return torch.randint_like(shelves, ITEMS // SHELVES) * SHELVES + shelves

    shelves, lengths = torch.randint(SHELVES, (rows,)), torch.randint(1, 9, (rows,))
    return items_from(shelves.repeat_interleave(lengths)), lengths.cumsum(0) - lengths, items_from(shelves)


def all_pairs(outputs: dict[str, Tensor]) -> Tensor:
    """(rows, rows) every user's score for every row's item. The true pairs are on the diagonal."""
    return outputs["user_vector"] @ outputs["item_vector"].T


def train() -> tuple[nn.Module, tuple[Tensor, Tensor, Tensor]]:
    """The model, and some held-out inputs."""
    torch.manual_seed(0)
    model = TwoTower()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(400):
        optimizer.zero_grad()
        nn.functional.cross_entropy(all_pairs(model(*made_up_purchases(512))), torch.arange(512)).backward()
        optimizer.step()

    inputs = made_up_purchases(1000)
    scores = all_pairs(model(*inputs))
    ranks = (scores > scores.diagonal()[:, None]).sum(dim=1)
    print(f"Held-out recall at 20 of 1,000: {(ranks < 20).float().mean():.3f} (guessing gets 0.02)")
    return model, inputs


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a two-tower model on made-up purchases, and export it.")
    parser.add_argument("-o", "--output", type=Path, default=Path("two_tower.pt2"), help="the archive to write")
    output = parser.parse_args().output
    model, example = train()
    serrate.export(model, example, output)
    print(f"Serve it with: serrate serve {shlex.quote(str(output))}")


if __name__ == "__main__":
    main()
