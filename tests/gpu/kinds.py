"""A small model of each kind that a GPU treats differently, in plain torch, with requests for it."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from tests.exports import Model, flat, save, starts

IDS, WIDTH, LENGTH = 50, 16, 6


def one_id(rng):
    return rng.randrange(IDS)


def id_list(rng):
    return [one_id(rng) for _ in range(rng.choice([0, 1, 2, 3, 40]))]


def weighted_list(rng):
    ids = id_list(rng)
    return {"values": ids, "weights": [rng.random() for _ in ids]}


def padded_ids(rng):
    return [one_id(rng) for _ in range(LENGTH)]


def numbers(rng):
    return [rng.gauss(0, 1) for _ in range(WIDTH)]


@dataclass
class Kind:
    model: nn.Module
    features: dict[str, Callable]
    """What draws a row of each."""
    shared: tuple[str, ...] = ()
    """Those that all of a request's rows share."""

    def request(self, rows, seed):
        """A body, and the eager model's scores for its rows."""
        rng = random.Random(seed)
        shared = {name: self.features[name](rng) for name in self.shared}
        own = {name: [draw(rng) for _ in range(rows)] for name, draw in self.features.items() if name not in shared}
        with torch.no_grad():
            scores = self.model(**self.arguments(own | {name: [cell] * rows for name, cell in shared.items()}))
        return {"inputs": own} | ({"shared": shared} if shared else {}), scores

    def arguments(self, columns):
        found = {}
        for name, draw in self.features.items():
            column = columns[name]
            if draw is weighted_list:
                found[f"{name}_weights"] = flat([cell["weights"] for cell in column], torch.float32)
                column = [cell["values"] for cell in column]
            if draw in (id_list, weighted_list):
                found |= {f"{name}_values": flat(column), f"{name}_offsets": starts(column)}
            else:
                found[name] = torch.tensor(column)
        return found

    def save(self, path):
        rng = random.Random(1)
        columns = {name: [draw(rng) for _ in range(7)] for name, draw in self.features.items()}
        return save(path, self.model, self.arguments(columns))


def head(inputs):
    """Wide enough for `--precision` to apply."""
    return nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))


def bags():
    def forward(m, x, a_values, a_offsets, b_values, b_offsets, b_weights):
        pooled = [bag(a_values, a_offsets) for bag in (m.mean, m.max, m.odd)]
        return m.head(torch.cat([x, *pooled, m.sum(b_values, b_offsets, b_weights)], 1))

    tables = {mode: nn.EmbeddingBag(IDS, WIDTH, mode=mode) for mode in ("sum", "mean", "max")}
    model = Model(forward, **tables, odd=nn.EmbeddingBag(IDS, 5, mode="sum"), head=head(4 * WIDTH + 5))
    return Kind(model, {"x": numbers, "a": id_list, "b": weighted_list})


def fields():
    def forward(m, user, columns):
        each = m.table(columns + torch.arange(LENGTH, device=columns.device) * IDS)
        return m.head(torch.cat([m.users(user * 7919 % 13), each.flatten(1), each.sum(1).square()], 1))

    tables = {"users": nn.Embedding(13, 8), "table": nn.Embedding(LENGTH * IDS, 8)}
    return Kind(Model(forward, **tables, head=head(8 * (LENGTH + 2))), {"user": one_id, "columns": padded_ids})


def attention(shared=()):
    def forward(m, history, item):
        keys, query = m.table(history), m.table(item)
        weights = m.weigh(torch.cat([keys, keys * query.unsqueeze(1)], 2)).squeeze(2)
        weights = weights.masked_fill(history == 0, -1e9).softmax(1)
        return m.head(torch.cat([query, (weights.unsqueeze(2) * keys).sum(1)], 1))

    model = Model(forward, table=nn.Embedding(IDS, WIDTH), weigh=nn.Linear(2 * WIDTH, 1), head=head(2 * WIDTH))
    return Kind(model, {"history": padded_ids, "item": one_id}, shared)


def shared_history():
    return attention(("history",))


def shared_tower():
    def forward(m, x, history_values, history_offsets, item):
        return (m.user(torch.cat([x, m.bag(history_values, history_offsets)], 1)) * m.items(item)).sum(1)

    user = nn.Sequential(nn.Linear(2 * WIDTH, 256), nn.ReLU(), nn.Linear(256, WIDTH))
    model = Model(forward, bag=nn.EmbeddingBag(IDS, WIDTH), items=nn.Embedding(IDS, WIDTH), user=user)
    return Kind(model, {"x": numbers, "history": id_list, "item": one_id}, ("x", "history"))


def jagged():
    """Each id's vector passes through a layer before its row sums them."""

    def forward(m, a_values, a_offsets):
        rows, count = a_offsets.shape[0], a_values.shape[0]
        lengths = torch.cat([a_offsets, a_offsets.new_full((1,), count)]).diff()
        owners = torch.arange(rows, device=a_values.device).repeat_interleave(lengths, output_size=count)
        vectors = m.layer(m.table(a_values)).tanh()
        return m.head(vectors.new_zeros(rows, WIDTH).index_add(0, owners, vectors))

    model = Model(forward, table=nn.Embedding(IDS, WIDTH), layer=nn.Linear(WIDTH, WIDTH), head=head(WIDTH))
    return Kind(model, {"a": id_list})


def guarded():
    """Only a guard can tell that a product lies outside the table, which those of `one_id` never do."""
    model = Model(lambda m, a, b: m.head(m.table(a * b)), table=nn.Embedding(IDS * IDS, WIDTH), head=head(WIDTH))
    return Kind(model, {"a": one_id, "b": one_id})


def make(build, seed=0):
    torch.manual_seed(seed)
    return build()
