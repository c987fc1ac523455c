"""A model with two towers and a head over both, its items, and its eager scores."""

import random

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn
from torch.nn.functional import cosine_similarity

from tests import exports

COUNT = 40
ITEMS = [
    {"item": 3 * at % 50, "tags": random.Random(at).sample(range(9), at % 4), "size": [at / 8, 1.0]}
    for at in range(COUNT)
]
USER = {"history": [1, 2, 2], "age": 0.5}
TOML = '[items]\nkey = "item"\nfile = "items.parquet"\n'


def forward(m, history_values, history_offsets, age, item, tags_values, tags_offsets, size):
    user = m.user(m.history(history_values, history_offsets)) * age[:, None]
    vector = m.tower(torch.cat([m.items(item), m.tags(tags_values, tags_offsets), size], 1).relu_())
    return {
        "dot": (user * vector).sum(1).sigmoid(),
        "cosine": cosine_similarity(user, vector),
        "bmm": torch.bmm(user[:, None], vector[:, :, None])[:, 0],
        "head": m.head(torch.cat([user, vector], 1).tanh())[:, 0],
        "vector": vector,
    }


def model():
    torch.manual_seed(0)
    tables = {"history": nn.EmbeddingBag(20, 16), "items": nn.Embedding(50, 16), "tags": nn.EmbeddingBag(9, 16)}
    return exports.Model(forward, **tables, user=nn.Linear(16, 8), tower=nn.Linear(34, 8), head=nn.Linear(16, 1))


def tensors(rows):
    given = {name: torch.tensor([row[name] for row in rows]) for name in ("age", "item", "size")}
    for name in ("history", "tags"):
        lists = [row[name] for row in rows]
        given |= {f"{name}_values": exports.flat(lists), f"{name}_offsets": exports.starts(lists)}
    return given


def eager(items=ITEMS, module=None):
    with torch.no_grad():
        return (module or model())(**tensors([USER | item for item in items]))


def write_items(folder, items=ITEMS):
    pq.write_table(pa.Table.from_pylist(items), folder / ".items")
    (folder / ".items").rename(folder / "items.parquet")


def write_shop(archive, folder, rules="", items=ITEMS):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.pt2").hardlink_to(archive)
    (folder / "model.toml").write_text(f"{rules}\n{TOML}")
    write_items(folder, items)
    return folder / "model.pt2"
