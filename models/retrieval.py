"""Trains a SASRec to name a person's next film on MovieLens, and exports it as it is, with a table of the films.

    python models/retrieval.py ml-latest-small

MovieLens is by GroupLens Research (Harper and Konstan, 2015). The README.txt that comes with it has its terms,
which rule out commercial use without permission.
"""

import argparse
import csv
import re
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

HISTORY, WIDTH, BATCH, EPOCHS = 20, 32, 32, 2
RULES = """
[features.history]
vocabulary = "movies.txt"
base = 10
pad = "left"
keep = "last"
out_of_range = "drop"

[items]
output = "output"
key = "history"
file = "movies.parquet"
attributes = ["genres", "year"]
"""

Film = dict[str, Any]
"""Under `history` MovieLens's own `movieId`, and its `genres` and `year`. The model's id for film n is n + 1."""


class SASRec(nn.Module):
    def __init__(self, films: int) -> None:
        super().__init__()
        self.films, self.places = nn.Embedding(films + 1, WIDTH, padding_idx=0), nn.Embedding(HISTORY, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.1, batch_first=True)
        for table in (self.films, self.places):
            nn.init.normal_(table.weight, std=0.05)

    def encode(self, history: Tensor) -> Tensor:
        """(rows, HISTORY, WIDTH) what the person is after, once they have seen each film."""
        future = torch.ones(HISTORY, HISTORY, dtype=torch.bool).triu(1)
        return self.layer(self.films(history) + self.places.weight, src_mask=future)

    def forward(self, history: Tensor) -> Tensor:
        """(rows, films + 1) from (rows, HISTORY), in which the latest film is the last."""
        return self.encode(history)[:, -1] @ self.films.weight.T


def read(folder: Path) -> tuple[list[Film], list[list[int]]]:
    """The films, and the `movieId`s of those that each person liked, the earliest first."""
    with (folder / "movies.csv").open(encoding="utf-8-sig", newline="") as file:
        films = []
        for row in csv.DictReader(file):
            year = re.search(r"\((\d{4})\)\s*$", row["title"])
            films.append(
                {"history": int(row["movieId"]), "genres": row["genres"].split("|"), "year": year and int(year[1])}
            )
    timelines = defaultdict(list)
    with (folder / "ratings.csv").open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            if float(row["rating"]) >= 4:
                timelines[row["userId"]].append((int(row["timestamp"]), int(row["movieId"])))
    return films, [[movie for _, movie in sorted(own)] for own in timelines.values() if len(own) > 2]


def padded(histories: list[list[int]], films: list[Film], width: int = HISTORY) -> Tensor:
    """(histories, width) the model's ids for the last films of each."""
    ids = {film["history"]: at for at, film in enumerate(films, 1)}
    return torch.tensor([([0] * width + [ids[movie] for movie in own])[-width:] for own in histories])


def train(folder: Path) -> tuple[SASRec, tuple[list[list[int]], list[Film]]]:
    """The model, each person's history before the last film that they liked, and the films."""
    torch.manual_seed(0)
    films, timelines = read(folder)
    histories, model = [own[:-1] for own in timelines], SASRec(len(films))
    runs = [own[max(0, end - HISTORY - 1) : end] for own in histories for end in range(len(own), 1, -HISTORY)]
    windows, optimizer = padded(runs, films, HISTORY + 1), torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    for chosen in torch.cat([torch.randperm(len(windows)) for _ in range(EPOCHS)]).split(BATCH):
        seen, following = windows[chosen, :-1], windows[chosen, 1:]
        logits = model.encode(seen)[seen > 0] @ model.films.weight.T
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, following[seen > 0]).backward()
        optimizer.step()

    top = model.eval()(padded(histories, films)).topk(100).indices
    recall = (top == padded(timelines, films, 1)).sum() / len(timelines)
    print(f"Held-out recall at 100 of {len(films):,}: {recall:.3f} (guessing gets {100 / len(films):.2f})")
    return model, (histories, films)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a SASRec on MovieLens, and export it with its films.")
    parser.add_argument("folder", type=Path, help="the unzipped ml-latest-small")
    parser.add_argument("-o", "--output", type=Path, default=Path("retrieval.pt2"), help="the archive to write")
    arguments = parser.parse_args()
    if not (arguments.folder / "ratings.csv").is_file():
        parser.error(f"there is no ratings.csv in {arguments.folder}; name the folder that the MovieLens zip holds")
    model, (histories, films) = train(arguments.folder)
    with TemporaryDirectory() as folder:
        Path(folder, "model.toml").write_text(RULES)
        Path(folder, "movies.txt").write_text("".join(f"{movie}\n" for movie in [0, *(f["history"] for f in films)]))
        serrate.export(model, (padded(histories[:3], films),), arguments.output, features=Path(folder, "model.toml"))
    pq.write_table(pa.Table.from_pylist(films), arguments.output.with_name("movies.parquet"))
    print(f"Serve it with: serrate serve {shlex.quote(str(arguments.output))}")


if __name__ == "__main__":
    main()
