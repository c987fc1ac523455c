"""A model that takes each kind of column, and its eager scores."""

import torch
from torch import nn

from tests import exports

COUNTRIES = ["NA", "007", "côte"]
RULES = """
[features]
country = {vocabulary = "countries.txt", fallback_id = 3, default = 3}
user.out_of_range = "modulo"
price.default = 2.5
"""
ROWS = [
    {"user": 2**53 + 1, "country": "NA", "tags": [1, 2], "price": 1.5, "size": [1.0, 2.0]},
    {"user": 7, "country": "007", "tags": [], "price": None, "size": [0.5, 0.0]},
    {"user": 12, "country": "côte", "tags": [4], "price": 3.0, "size": [2.0, 2.0]},
    {"user": 0, "country": None, "tags": [0, 0, 3], "price": 0.0, "size": [1.0, 1.0]},
]


def forward(m, user, country, tags_values, tags_offsets, price, size):
    vectors = m.users(user) + m.countries(country) + m.tags(tags_values, tags_offsets) + size
    return {"click": vectors.sum(1) * price, "vector": vectors}


def model():
    torch.manual_seed(0)
    tables = {"users": nn.Embedding(11, 2), "countries": nn.Embedding(4, 2), "tags": nn.EmbeddingBag(5, 2)}
    return exports.Model(forward, **tables)


def tensors(rows):
    tags = [row["tags"] for row in rows]
    return {
        "user": torch.tensor([row["user"] % 11 for row in rows]),
        "country": torch.tensor([[*COUNTRIES, None].index(row["country"]) for row in rows]),
        "tags_values": exports.flat(tags),
        "tags_offsets": exports.starts(tags),
        "price": torch.tensor([2.5 if row["price"] is None else row["price"] for row in rows]),
        "size": torch.tensor([row["size"] for row in rows]),
    }


def eager(rows=ROWS):
    return model()(**tensors(rows))


def write_ranker(folder):
    (folder / "ranker.toml").write_text(RULES)
    (folder / "countries.txt").write_text("\n".join(COUNTRIES), "utf-8")
    return exports.save(folder / "ranker.pt2", model(), tensors(ROWS))
