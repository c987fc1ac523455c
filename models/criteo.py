"""Trains a click model on raw Criteo-style rows, and exports one archive that takes those rows as they are.

    python models/criteo.py [day_0]

A line has a label, 13 counts and 26 hexadecimal categories, with tabs between them. Any but the label may be empty.
Without a file, the rows are made up.
"""

import argparse
import random
import shlex
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

import serrate

COUNTS, CATEGORIES = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
WORDS, WIDTH, BATCH, MAX_ROWS = 5000, 4, 256, 200_000
RARE, MISSING = WORDS, WORDS + 1  # each table's last two rows

RULES = f"""
[features."I*"]
default = nan

[features."C*"]
base = 16
vocabulary = "{{feature}}.txt"
fallback_id = {RARE}
default = {MISSING}
"""

Row = dict[str, Any]


class ClickModel(nn.Module):
    def __init__(self, vocabularies: dict[str, list[str]]) -> None:
        super().__init__()
        self.vocabularies = vocabularies
        self.tables = nn.ModuleDict({name: nn.Embedding(WORDS + 2, WIDTH) for name in CATEGORIES})
        self.head = nn.Sequential(nn.Linear(2 * len(COUNTS) + WIDTH * len(CATEGORIES), 32), nn.ReLU(), nn.Linear(32, 1))
        for table in self.tables.values():
            nn.init.normal_(table.weight, std=0.01)

    def forward(self, columns: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each column is (rows,), and is served as a feature of its name. A missing count is NaN."""
        counts = torch.stack([columns[name] for name in COUNTS], dim=1)
        numbers = [counts.nan_to_num(0).clamp(min=0).log1p() / 4, counts.isnan().float()]
        vectors = [table(columns[name]) for name, table in self.tables.items()]
        return {"ctr": self.head(torch.cat(numbers + vectors, dim=1)).squeeze(1).sigmoid()}


def made_up_lines(count: int) -> Iterator[str]:
    """Clicks follow C1, and whether I1 is missing."""
    rng = random.Random(0)
    for _ in range(count):
        counts = [str(int(rng.expovariate(0.05))) * (rng.random() > 0.3) for _ in COUNTS]
        kinds = [int(rng.paretovariate(0.7)) for _ in CATEGORIES]
        words = [f"{kind * 2654435761 % 2**32:08x}" * (rng.random() > 0.1) for kind in kinds]
        clicked = rng.random() < 0.05 + 0.5 * (kinds[0] % 2) + 0.3 * (not counts[0])
        yield "\t".join([str(int(clicked)), *counts, *words])


def parsed(line: str) -> tuple[Row, float]:
    """A row as callers will send it, and its label."""
    label, *cells = line.rstrip("\r\n").split("\t")
    row: Row = {name: cell or None for name, cell in zip(COUNTS + CATEGORIES, cells, strict=True)}
    return row | {name: row[name] and int(row[name]) for name in COUNTS}, float(label)


def tensors_of(rows: list[Row], vocabularies: dict[str, list[str]]) -> dict[str, Tensor]:
    """What training does to raw rows. `RULES` tell the server to do the same."""
    columns = {name: torch.tensor([torch.nan if r[name] is None else float(r[name]) for r in rows]) for name in COUNTS}
    for name, words in vocabularies.items():
        ids = {None: MISSING} | {word: at for at, word in enumerate(words)}
        columns[name] = torch.tensor([ids.get(row[name], RARE) for row in rows])
    return columns


def common_words(rows: list[Row], name: str) -> list[str]:
    counts = Counter(row[name] for row in rows if row[name])
    return [word for word, count in counts.most_common(WORDS) if count > 1] or ["0"]


def train(lines: Iterator[str]) -> tuple[ClickModel, tuple[list[Row], dict[str, Tensor]]]:
    """The model, and the last tenth of the rows, held out: raw, and as its input."""
    torch.manual_seed(0)
    rows, labels = map(list, zip(*map(parsed, islice(filter(str.strip, lines), MAX_ROWS)), strict=True))
    clicks, split = torch.tensor(labels), len(rows) * 9 // 10
    model = ClickModel({name: common_words(rows[:split], name) for name in CATEGORIES})
    columns, optimizer = tensors_of(rows, model.vocabularies), torch.optim.Adam(model.parameters(), 0.01, fused=True)
    for chosen in torch.randperm(split).split(BATCH):
        optimizer.zero_grad()
        scores = model({name: column[chosen] for name, column in columns.items()})["ctr"]
        nn.functional.binary_cross_entropy(scores, clicks[chosen]).backward()
        optimizer.step()

    held_out = {name: column[split:] for name, column in columns.items()}
    scores, clicked = model(held_out)["ctr"].detach(), clicks[split:] == 1
    ranks = torch.searchsorted(scores[~clicked].sort().values, scores[clicked])
    print(f"Held-out AUC: {ranks.float().mean() / (~clicked).sum():.3f} (guessing gets 0.5)")
    return model, (rows[split:], held_out)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a click model on raw Criteo-style rows, and export it.")
    parser.add_argument("file", type=Path, nargs="?", help=f"your own rows, of which it reads the first {MAX_ROWS:,}")
    parser.add_argument("-o", "--output", type=Path, default=Path("criteo.pt2"), help="the archive to write")
    arguments = parser.parse_args()
    if arguments.file:
        with arguments.file.open(encoding="utf-8-sig") as file:
            model, (_, example) = train(file)
    else:
        model, (_, example) = train(made_up_lines(20_000))
    with TemporaryDirectory() as folder:
        for name, words in model.vocabularies.items():
            Path(folder, f"{name}.txt").write_text("\n".join(words))
        Path(folder, "model.toml").write_text(RULES)
        serrate.export(model, (example,), arguments.output, features=Path(folder, "model.toml"))
    print(f"Serve it with: serrate serve {shlex.quote(str(arguments.output))}")


if __name__ == "__main__":
    main()
