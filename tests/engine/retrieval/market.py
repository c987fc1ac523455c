"""Models whose weights are small whole numbers, so that every score is exact and many tie, with their items."""

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import serrate
from tests import exports

IDS, TAGS, WIDTH, HISTORY = 700, 6, 4, 3
ATTRIBUTES = 'attributes = ["category", "in_stock", "rating", "labels"]'
SCHEMA = {
    "category": pa.string(),
    "in_stock": pa.bool_(),
    "rating": pa.float32(),
    "labels": pa.list_(pa.string()),
    "tags": pa.list_(pa.int64()),
    "price": pa.int32(),
}
VALUES = {
    "category": ["skin", "hair", "nails", "é"],
    "in_stock": [True, False],
    "rating": [0.1, 2.5, 3, 4.7],
    "labels": ["new", "sale", "eco"],
    "tags": list(range(TAGS)),
    "price": list(range(30)),
}


def whole(module):
    torch.manual_seed(0)
    for weight in module.requires_grad_(False).parameters():
        weight.copy_(torch.randint(-2, 3, weight.shape))
    return module


class Towers:
    """Scores a user with an item in each row."""

    key, outputs, columns = "item", ("click", "buy", "head"), tuple(SCHEMA)
    tables = ("history.weight", "items.weight", "tags.weight")
    toml = f'[items]\nkey = "item"\nfile = "items.parquet"\n{ATTRIBUTES}\n'

    def __init__(self):
        def forward(m, history, item, tags_values, tags_offsets, price):
            user, vector = m.history(history).sum(1), m.items(item) + m.tags(tags_values, tags_offsets)
            return {
                "click": (user * vector).sum(1),
                "buy": (m.taste(user) * vector).sum(1) - price,
                "head": m.head(torch.cat([user, vector], 1).relu())[:, 0],
            }

        tables = {name: nn.Embedding(IDS, WIDTH) for name in ("history", "items")}
        layers = {"taste": nn.Linear(WIDTH, WIDTH), "head": nn.Linear(2 * WIDTH, 1)}
        self.module = whole(exports.Model(forward, **tables, tags=nn.EmbeddingBag(TAGS, WIDTH, mode="sum"), **layers))

    def inputs(self, history, items):
        tags = [item["tags"] or [] for item in items]
        return {
            "history": torch.tensor([history] * len(items)),
            "item": torch.tensor([item["item"] for item in items]),
            "tags_values": exports.flat(tags),
            "tags_offsets": exports.starts(tags),
            "price": torch.tensor([float(item["price"]) for item in items]),
        }

    def export(self, path):
        items = [{"item": at, "tags": [at] * at, "price": at} for at in range(3)]
        return serrate.export(self.module, self.inputs([1, 2, 3], items), path)

    def eager(self, history, items):
        return {name: scores.tolist() for name, scores in self.module(**self.inputs(history, items)).items()}


class NextItem:
    """Has a column for each item: by its table of items, by a layer of its own, and by something that is no product."""

    key, outputs, columns = "history", ("tied", "layer", "running"), tuple(SCHEMA)[:4]
    tables = ("items.weight",)
    toml = f'[items]\noutput = "tied"\nkey = "history"\nfile = "items.parquet"\n{ATTRIBUTES}\n'

    def __init__(self):
        def forward(m, history):
            user = m.items(history).sum(1)
            layer = m.layer(user.relu())
            return {"tied": 2 * (user @ m.items.weight.T) + m.layer.bias, "layer": layer, "running": layer.cumsum(1)}

        self.module = whole(exports.Model(forward, items=nn.Embedding(IDS, WIDTH, 0), layer=nn.Linear(WIDTH, IDS)))

    def export(self, path):
        return serrate.export(self.module, (torch.tensor([[1, 2, 3]] * 3),), path)

    def eager(self, history, items):
        columns = [item["history"] for item in items]
        return {name: scores[0, columns].tolist() for name, scores in self.module(torch.tensor([history])).items()}


def random_cell(rng, column):
    if column != "price" and rng.random() < 0.15:
        return None
    return rng.sample(VALUES[column], rng.randrange(3)) if column in ("labels", "tags") else rng.choice(VALUES[column])


def random_item(rng, kind, key):
    return {kind.key: key} | {column: random_cell(rng, column) for column in kind.columns}


def as_table(items):
    return pa.table({name: pa.array([item[name] for item in items], SCHEMA.get(name)) for name in items[0]})


def write_version(folder, archive, kind, items):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.pt2").hardlink_to(archive)
    (folder / "model.toml").write_text(kind.toml)
    pq.write_table(as_table(items), folder / "items.parquet")
    return folder / "model.pt2"


def passes(item, filter):
    """What a filter means, in the plainest way."""
    for column, test in filter.items():
        entries = [] if item[column] is None else item[column] if isinstance(item[column], list) else [item[column]]
        test = test if isinstance(test, dict) else {"any": test}
        lists = {name: own if isinstance(own, list) else [own] for name, own in test.items()}
        if "any" in test and not any(entry in lists["any"] for entry in entries):
            return False
        if any(entry in lists.get("not", ()) for entry in entries):
            return False
        within = (test.get("min", entry) <= entry <= test.get("max", entry) for entry in entries)
        if test.keys() & {"min", "max"} and not any(within):
            return False
    return True


def best(kind, items, shared, top_k, rank_by, filter=None, exclude=()):
    """By a plain sort of the eager model's scores: the keys, and each output's scores."""
    items = [item for item in items if passes(item, filter or {}) and item[kind.key] not in exclude]
    if not items:
        return [], {name: [] for name in kind.outputs}
    scores, weights = kind.eager(shared["history"], items), rank_by if isinstance(rank_by, dict) else {rank_by: 1}
    order = sorted(range(len(items)), key=lambda at: -sum(w * scores[name][at] for name, w in weights.items()))[:top_k]
    return [items[at][kind.key] for at in order], {name: [own[at] for at in order] for name, own in scores.items()}
