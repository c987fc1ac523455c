"""Trains a two-tower model to retrieve films on MovieLens, and exports it with a table of all the films.

    python models/retrieval.py ml-latest-small

MovieLens is by GroupLens Research (Harper and Konstan, 2015). The README.txt that comes with it has its terms,
which rule out commercial use without permission.
"""

import argparse
import csv
import shlex
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor, nn

import serrate

HISTORY, WIDTH, BATCH, NEGATIVES = 20, 32, 512, 512

Catalogue = dict[str, list[Any]]
"""A column for each feature of a film: `movie`, which is MovieLens's own `movieId`, and its `genres`."""


class TwoTower(nn.Module):
    def __init__(self, movies: int, genres: int) -> None:
        super().__init__()
        self.history = nn.EmbeddingBag(movies, WIDTH, mode="mean", sparse=True)
        self.movies, self.genres = nn.Embedding(movies, WIDTH, sparse=True), nn.EmbeddingBag(genres, WIDTH)
        self.user_layer, self.item_layer = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        for table in (self.history, self.movies, self.genres):
            nn.init.normal_(table.weight, std=0.05)

    def user_tower(self, values: Tensor, offsets: Tensor) -> Tensor:
        return self.user_layer(self.history(values, offsets))

    def item_tower(self, movie: Tensor, values: Tensor, offsets: Tensor) -> Tensor:
        return self.item_layer(self.movies(movie) + self.genres(values, offsets))

    def forward(
        self,
        history_values: Tensor,
        history_offsets: Tensor,
        movie: Tensor,
        genres_values: Tensor,
        genres_offsets: Tensor,
    ) -> dict[str, Tensor]:
        user = self.user_tower(history_values, history_offsets)  # (rows, WIDTH)
        return {"score": (user * self.item_tower(movie, genres_values, genres_offsets)).sum(dim=1)}


def bags(lists: list[list[int]]) -> tuple[Tensor, Tensor]:
    lengths = torch.tensor(list(map(len, lists)))
    return torch.tensor([each for own in lists for each in own], dtype=torch.int64), lengths.cumsum(0) - lengths


def item_inputs(catalogue: Catalogue, chosen: list[int] | None = None) -> tuple[Tensor, Tensor, Tensor]:
    movie, genres = ([column[at] for at in chosen] if chosen else column for column in catalogue.values())
    return torch.tensor(movie), *bags(genres)


def read(folder: Path) -> tuple[Catalogue, list[list[int]]]:
    """The films in the order of their ids, and those that each person liked, the earliest first."""
    with (folder / "movies.csv").open(encoding="utf-8-sig", newline="") as file:
        genres = dict(sorted((int(row["movieId"]), row["genres"].split("|")) for row in csv.DictReader(file)))
    names, timelines = sorted({name for own in genres.values() for name in own}), defaultdict(list)
    with (folder / "ratings.csv").open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            if float(row["rating"]) >= 4:
                timelines[row["userId"]].append((int(row["timestamp"]), int(row["movieId"])))
    catalogue = {"movie": list(genres), "genres": [list(map(names.index, own)) for own in genres.values()]}
    return catalogue, [[movie for _, movie in sorted(own)] for own in timelines.values() if len(own) > 2]


def train(folder: Path) -> tuple[TwoTower, tuple[list[list[int]], Catalogue]]:
    """The model, each person's history before the last film that they liked, and the films."""
    torch.manual_seed(0)
    catalogue, timelines = read(folder)
    places = {movie: at for at, movie in enumerate(catalogue["movie"])}
    pairs = [(own[max(0, at - HISTORY) : at], places[own[at]]) for own in timelines for at in range(1, len(own) - 1)]
    model = TwoTower(max(places) + 1, max(map(max, catalogue["genres"])) + 1)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    with torch.sparse.check_sparse_tensor_invariants(False):
        for chosen in torch.cat([torch.randperm(len(pairs)) for _ in range(2)]).split(BATCH):
            histories, films = map(list, zip(*(pairs[at] for at in chosen.tolist()), strict=True))
            items = model.item_tower(*item_inputs(catalogue, films + torch.randint(len(places), (NEGATIVES,)).tolist()))
            users = model.user_tower(*bags(histories))
            logits = torch.cat([(users * items[: len(films)]).sum(1, keepdim=True), users @ items[len(films) :].T], 1)
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, torch.zeros(len(films), dtype=torch.int64)).backward()
            optimizer.step()

    histories = [own[-HISTORY - 1 : -1] for own in timelines]
    top = (model.user_tower(*bags(histories)) @ model.item_tower(*item_inputs(catalogue)).T).topk(100).indices
    recall = (top == torch.tensor([[places[own[-1]]] for own in timelines])).sum() / len(timelines)
    print(f"Held-out recall at 100 of {len(places):,}: {recall:.3f} (guessing gets {100 / len(places):.2f})")
    return model, (histories, catalogue)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a two-tower model on MovieLens, and export it with its films.")
    parser.add_argument("folder", type=Path, help="the unzipped ml-latest-small")
    parser.add_argument("-o", "--output", type=Path, default=Path("retrieval.pt2"), help="the archive to write")
    arguments = parser.parse_args()
    if not (arguments.folder / "ratings.csv").is_file():
        parser.error(f"there is no ratings.csv in {arguments.folder}; name the folder that the MovieLens zip holds")
    model, (histories, catalogue) = train(arguments.folder)
    example = *bags(histories[:2]), *item_inputs(catalogue, [0, 1])
    with TemporaryDirectory() as folder:
        Path(folder, "model.toml").write_text('[items]\nkey = "movie"\nfile = "movies.parquet"\n')
        serrate.export(model, example, arguments.output, features=Path(folder, "model.toml"))
    pq.write_table(pa.table(catalogue), arguments.output.with_name("movies.parquet"))
    print(f"Serve it with: serrate serve {shlex.quote(str(arguments.output))}")


if __name__ == "__main__":
    main()
