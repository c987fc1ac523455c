"""A model that has diverged, or has changed since its export, gets no traffic."""

import math
import zipfile

import pytest
import torch
from torch import nn

import serrate
from serrate.compiler.load import load
from serrate.core.settings import Settings
from serrate.engine.job import job_for
from tests import exports

pytestmark = pytest.mark.slow

EXAMPLE = {"x": torch.ones(2, 3)}


def linear(weight=None, buffer=None):
    model = exports.Model(lambda m, x: (m.head(x) + m.mask).softmax(1), head=nn.Linear(3, 3))
    model.register_buffer("mask", torch.tensor(buffer or [0.0] * 3))
    if weight:
        model.head.weight.data[1, 2] = weight
    return model


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"weight": math.nan}, "'head.weight' has 1 NaN"),
        ({"weight": -math.inf}, "'head.weight' has 1 infinite"),
        ({"buffer": [1, math.inf, 2]}, "'mask' has 1 infinite"),
    ],
)
def test_export_names_a_weight_that_is_not_finite(tmp_path, fault, cause):
    with pytest.raises(serrate.ExportError, match=cause):
        serrate.export(linear(**fault), EXAMPLE, tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    model = linear(buffer=[0, -math.inf, 0])
    return model, serrate.export(model, EXAMPLE, tmp_path_factory.mktemp("masked") / "model.pt2")


def test_a_mask_exports_and_torch_still_opens_the_archive(masked):
    model, path = masked
    exports.assert_close(torch.export.load(path).module()(EXAMPLE["x"]).detach(), model(**EXAMPLE))


def test_every_route_is_checked_against_the_eager_models_scores(masked):
    model, path = masked
    stored = [check for check in load(job_for(path, Settings(device="cpu"))).opened.checks[0] if check.tolerance]
    assert len(stored) >= 3
    for rows, scores, *_ in stored:
        exports.assert_close(scores["output"].values, model(torch.tensor(rows.dense[0])))


def test_weights_that_changed_after_the_export_are_refused(masked, tmp_path):
    model, path = masked
    old, new = ((model.head.weight * scale).detach().numpy().tobytes() for scale in (1, 2))
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "model.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, new if source.read(name) == old else source.read(name))
    with pytest.raises(serrate.LoadError, match="rows whose scores were stored at export"):
        serrate.load(tmp_path / "model.pt2", device="cpu")


def test_a_table_of_nan_is_refused_although_empty_lists_score(tmp_path):
    bag = nn.EmbeddingBag.from_pretrained(torch.full((5, 2), math.nan), mode="sum")
    model = exports.Model(lambda m, a_values, a_offsets: m.bag(a_values, a_offsets).sum(1), bag=bag)
    example = {"a_values": torch.tensor([1, 2, 3]), "a_offsets": torch.tensor([0, 1])}
    with pytest.raises(serrate.LoadError, match="NaN or infinite for every made-up row"):
        serrate.load(exports.save(tmp_path / "model.pt2", model, example), device="cpu")


@pytest.mark.parametrize("bias", [1.0, math.inf])
def test_infinite_scores_for_all_made_up_rows_are_refused_only_beside_an_infinite_weight(tmp_path, bias):
    head = nn.Linear(1, 1)
    nn.init.constant_(head.bias, bias), nn.init.zeros_(head.weight)
    model = exports.Model(lambda m, x: m.head(x) / (x > 1e6), head=head)
    path = exports.save(tmp_path / "model.pt2", model, {"x": torch.full((3, 1), 2e6)})
    if bias == math.inf:
        with pytest.raises(serrate.LoadError, match="NaN or infinite for every made-up row"):
            serrate.load(path, device="cpu")
    else:
        assert serrate.load(path, device="cpu").predict(instances=[{"x": [2e6]}])["output"].tolist() == [[1.0]]
