"""What a model does after its dot product decides which scan it takes, and never what it returns."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import serrate
from serrate.core import extension
from serrate.engine.engine import Engine
from tests import exports
from tests.engine.retrieval import market
from tests.exports import assert_close

USERS, ITEMS = 5, 600
LINEAR = {
    "biases": lambda m, dot, user, item: m.user_bias(user)[:, 0] + dot - 3 * m.item_bias(item)[:, 0] + 0.5,
    "learned temperature": lambda m, dot, user, item: -(dot * m.log_scale.exp()) / 4,
    "scale for each user": lambda m, dot, user, item: (dot + m.item_bias(item)[:, 0]) / m.user_bias(user)[:, 0],
    "sigmoid": lambda m, dot, user, item: (dot[:, None] / 8 + m.item_bias(item)).sigmoid(),
    "saturated": lambda m, dot, user, item: (dot * 100).sigmoid(),
    "bmm": lambda m, dot, user, item: torch.bmm(m.users(user)[:, None], m.items(item)[:, :, None])[:, 0],
    "no user": lambda m, dot, user, item: m.item_bias(item)[:, 0],
}
OTHERS = {
    "squared": lambda m, dot, user, item: dot * dot,
    "scale for each item": lambda m, dot, user, item: dot * m.item_bias(item)[:, 0],
    "after a sigmoid": lambda m, dot, user, item: 1 - (dot / 8).sigmoid(),
    "rounded": lambda m, dot, user, item: torch.div(dot, 4, rounding_mode="floor"),
    "alpha": lambda m, dot, user, item: torch.add(dot, m.item_bias(item)[:, 0], alpha=3),
}


def forward(m, user, item):
    dot = (m.users(user) * m.items(item)).sum(1)
    return {name: tail(m, dot, user, item) for name, tail in (LINEAR | OTHERS).items()}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"users": (USERS, 8), "items": (ITEMS, 8), "user_bias": (USERS, 1), "item_bias": (ITEMS, 1)}
    module = exports.Model(forward, **{name: nn.Embedding(*size) for name, size in sizes.items()})
    module.log_scale = nn.Parameter(torch.tensor(0.7))
    for table in module.requires_grad_(False).children():
        table.weight.copy_((table.weight * 2).round())
    module.user_bias.weight[:, 0], module.users.weight[3] = torch.tensor([2, -4, 0, 1, 0.5]), 0
    folder = tmp_path_factory.mktemp("tails")
    serrate.export(module, {"user": torch.arange(3), "item": torch.arange(3)}, folder / "model.pt2")
    pd.DataFrame({"item": range(ITEMS)}).to_parquet(folder / "items.parquet")
    (folder / "model.toml").write_text('[items]\nkey = "item"\nfile = "items.parquet"')
    return module, serrate.load(folder / "model.pt2", device="cpu")


@pytest.mark.skipif(bool(extension.NO_KERNELS), reason="needs the extension's kernels")
def test_the_user_tower_runs_by_a_plan_unless_it_reaches_a_floor(loaded, archives, tmp_path, monkeypatch):
    kind, shared = market.Towers(), {"history": [1, 2, 3]}
    items = [market.random_item(random.Random(key), kind, key) for key in range(30)]
    plain = serrate.load(market.write_version(tmp_path, archives[market.Towers], kind, items), device="cpu")
    batches, score = [], Engine.score
    monkeypatch.setattr(Engine, "score", lambda engine, rows: batches.append(len(rows)) or score(engine, rows))
    loaded[1].predict(shared={"user": 1}, items="all", top_k=3, rank_by="rounded")
    assert not batches
    found = plain.predict(shared=shared, items="all", top_k=3, rank_by="buy")
    assert (found["items"].tolist(), batches) == (market.best(kind, items, shared, 3, "buy")[0], [1])


@pytest.mark.parametrize(
    ("rank_by", "is_linear"),
    [
        *(({name: 1}, name in LINEAR) for name in LINEAR | OTHERS),
        ({"biases": 2**40, "scale for each user": -1}, True),
        ({"no user": 1, "saturated": 2}, False),
    ],
    ids=str,
)
def test_it_ranks_as_the_eager_model_does(loaded, linear_scans, rank_by, is_linear):
    module, predictor = loaded
    for user in range(USERS):
        eager = {name: own.ravel() for name, own in module(torch.full([ITEMS], user), torch.arange(ITEMS)).items()}
        best = (-sum(weight * eager[name].double() for name, weight in rank_by.items())).numpy().argsort(kind="stable")
        found = predictor.predict(shared={"user": user}, items="all", top_k=30, rank_by=rank_by, outputs=[*rank_by])
        assert found["items"].tolist() == best[:30].tolist()
        for name in rank_by:
            assert_close(np.ravel(found[name]), eager[name][best[:30]])
    divides_by_zero = "scale for each user" in rank_by
    assert len(linear_scans) == (USERS - divides_by_zero) * (is_linear and not extension.NO_KERNELS)
