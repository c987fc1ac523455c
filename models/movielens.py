"""Trains a model that attends over a person's past ratings to tell whether they will like a film, and exports it.

    python models/movielens.py ml-latest-small

MovieLens is by GroupLens Research (Harper and Konstan, 2015). The README.txt that comes with it has its terms,
which rule out commercial use without permission.
"""

import argparse
import csv
import shlex
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrec import EmbeddingCollection, EmbeddingConfig, JaggedTensor, KeyedJaggedTensor

import serrate

KEYS = ["liked", "disliked", "movie"]
HISTORY, WIDTH, BATCH = 30, 8, 512


class Rating(NamedTuple):
    """Lists hold MovieLens's own `movieId`s, the latest first."""

    liked: list[int]
    disliked: list[int]
    movie: list[int]
    label: bool  # four stars or more


class HistoryAttention(nn.Module):
    def __init__(self, movies: int) -> None:
        super().__init__()
        table = EmbeddingConfig(name="movies", num_embeddings=movies, embedding_dim=WIDTH, feature_names=KEYS)
        self.embeddings = EmbeddingCollection(tables=[table])
        self.query = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Sequential(nn.Linear(3 * WIDTH + 2, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, ids: KeyedJaggedTensor) -> dict[str, Tensor]:
        lists = self.embeddings(ids)
        movie = lists["movie"].to_padded_dense(1).squeeze(1)  # (rows, WIDTH)
        parts = [movie, self.attend(movie, lists["liked"]), self.attend(movie, lists["disliked"])]
        return {"like": self.head(torch.cat(parts, dim=1)).squeeze(1).sigmoid()}

    def attend(self, movie: Tensor, history: JaggedTensor) -> Tensor:
        """(rows, WIDTH + 1) how the films of `history` that bear on `movie` compare with it, and how many there are."""
        past = history.to_padded_dense(HISTORY)  # (rows, HISTORY, WIDTH)
        padding = torch.arange(HISTORY) >= history.lengths()[:, None]  # (rows, HISTORY)
        relevance = (past * self.query(movie)[:, None]).sum(dim=2).masked_fill(padding, -1e4)
        gist = (relevance.softmax(dim=1)[:, :, None] * past).sum(dim=1)
        return torch.cat([gist * movie, (~padding).float().mean(dim=1, keepdim=True)], dim=1)


def read_ratings(folder: Path) -> tuple[list[Rating], list[Rating]]:
    """Those to train on, and the last tenth of each person's, held out. A history holds only earlier ratings."""
    timelines = defaultdict(list)
    with (folder / "ratings.csv").open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            timelines[row["userId"]].append((int(row["timestamp"]), int(row["movieId"]), float(row["rating"]) >= 4))
    training, held_out = [], []
    for timeline in timelines.values():
        recent = []
        for position, (_, movie, label) in enumerate(sorted(timeline)):
            liked, disliked = [m for m, good in recent if good], [m for m, good in recent if not good]
            (training if position < 0.9 * len(timeline) else held_out).append(Rating(liked, disliked, [movie], label))
            recent = [(movie, label), *recent][:HISTORY]
    return training, held_out


def batch_of(ratings: list[Rating]) -> tuple[KeyedJaggedTensor, Tensor]:
    """The model's input, and the labels."""
    bags = [getattr(rating, key) for key in KEYS for rating in ratings]
    values, lengths = torch.tensor([movie for bag in bags for movie in bag]), torch.tensor([len(bag) for bag in bags])
    return KeyedJaggedTensor(KEYS, values, lengths=lengths), torch.tensor([float(rating.label) for rating in ratings])


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a liked film scores above one that was not."""
    likes, others = scores[labels == 1], scores[labels == 0].sort().values
    return torch.searchsorted(others, likes).float().mean().item() / len(others)


def train(folder: Path) -> tuple[nn.Module, KeyedJaggedTensor]:
    """The model, and its held-out input."""
    torch.manual_seed(0)
    training, held_out = read_ratings(folder)
    print(f"Training on {len(training):,} ratings", flush=True)
    model = HistoryAttention(movies=1 + max(rating.movie[0] for rating in training + held_out))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    for chosen in torch.randperm(len(training)).split(BATCH):
        ids, labels = batch_of([training[at] for at in chosen.tolist()])
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy(model(ids)["like"], labels).backward()
        optimizer.step()

    ids, labels = batch_of(held_out)
    print(f"Held-out AUC: {auc(model(ids)['like'].detach(), labels):.3f} (guessing gets 0.5)")
    return model, ids


def main() -> None:
    parser = argparse.ArgumentParser(description="Train an attention model on MovieLens, and export it.")
    parser.add_argument("folder", type=Path, help="the unzipped ml-latest-small")
    parser.add_argument("-o", "--output", type=Path, default=Path("movielens.pt2"), help="the archive to write")
    arguments = parser.parse_args()
    if not (arguments.folder / "ratings.csv").is_file():
        parser.error(f"there is no ratings.csv in {arguments.folder}; name the folder that the MovieLens zip holds")
    model, example = train(arguments.folder)
    serrate.export(model, example, arguments.output)
    print(f"Serve it with: serrate serve {shlex.quote(str(arguments.output))}")


if __name__ == "__main__":
    main()
