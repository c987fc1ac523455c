"""A stage in slices of rows gives what it gives whole."""

import numpy as np
import pytest
import torch
from torch import nn

from serrate.core.samples import sample_lengths, sample_rows, sharing
from serrate.core.settings import BackendName
from serrate.engine.engine import Engine
from serrate.engine.plan import Plan
from serrate.engine.routing import Router
from tests.exports import Model, assert_close, loaded


def attention(m, user, item):
    """The operator with no rule has the rows second, and so have the stages' ends on each side of it."""
    hidden = m.mix(m.tower(user).relu()[:, None] * item).transpose(0, 1).lgamma().transpose(0, 1)
    return (hidden @ hidden.mT).softmax(-1)[:, 0]


def sliced(opened, number, backend):
    recipe = opened._recipes.of(backend)._replace(slice_numbers=200)
    route = Router(opened.programs, {"sliced": recipe}, opened.device).route(number, "sliced")
    return Engine(Plan.of(route)), [step.kernel.slice_rows for step in route.steps if step.kernel.slice_rows]


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    torch.manual_seed(0)
    tower = nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 8))
    model, example = Model(attention, tower=tower, mix=nn.Linear(8, 8)), [torch.rand(4, 64), torch.rand(4, 3, 8)]
    return model, loaded(tmp_path_factory.mktemp("slices"), model, dict(zip(("user", "item"), example, strict=True)))


@pytest.mark.parametrize("backend", [BackendName.EAGER, BackendName.ONNX])
@pytest.mark.parametrize("shared", [frozenset(), frozenset(["user"])])
def test_slices_give_the_eager_models_scores(ranker, backend, shared):
    model, served = ranker
    signature, rng = served.signature, np.random.default_rng(0)
    engine, slices = sliced(served.opened, [each.shared for each in served.opened.programs].index(shared), backend)
    assert 0 < max(slices) < 37
    rows = sample_rows(signature, rng, sample_lengths(signature, rng, 37, 2))
    rows = sharing(rows, signature, shared, 3) if shared else rows
    given = {feature.name: torch.tensor(array) for feature, array in zip(signature.dense, rows.dense, strict=True)}
    assert_close(engine.score(rows)["output"].values, model(**given), 1e-4)


def test_a_stage_whose_rows_see_each_other_is_never_cut(tmp_path):
    model = Model(lambda m, x: m.head(x).softmax(0), head=nn.Linear(64, 64))
    assert sliced(loaded(tmp_path, model, {"x": torch.rand(4, 64)}).opened, 0, BackendName.EAGER)[1] == []
