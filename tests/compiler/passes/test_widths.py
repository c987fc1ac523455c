"""Exports whose width is free, against the eager model."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim

import serrate
from serrate.core.signature import Width
from serrate.errors import IdOutOfRange, InvalidRequest
from tests import exports
from tests.exports import Model, assert_close
from tests.servers import SERRATE, serving

FREE = Dim.DYNAMIC


def saved(folder, forward, width=FREE, **members):
    model = Model(forward, e=nn.Embedding(30, 8), **members)
    example = {"h": torch.randint(30, (4, 6)), "item": torch.randint(30, (4,))}
    return model, exports.save(folder / "m.pt2", model, example, {"h": {0: FREE, 1: width}, "item": {0: FREE}})


def mean(m, h, item):
    return (m.e(h).sum(1) * m.e(item)).sum(1) / h.shape[1]


def attention(m, h, item):
    return m.head(m.layer(m.e(h) + m.places(torch.arange(h.shape[1])))[:, -1] * m.e(item))


def by_place(m, h, item):
    return (m.e(h.reshape(-1)).view(h.shape[0], -1, 8) * m.e(item)[:, None]).sum(2)


@pytest.mark.parametrize(
    "forward", [mean, *(pytest.param(each, marks=pytest.mark.slow) for each in (by_place, attention))]
)
def test_each_width_scores_as_eager_in_a_batch_of_two_requests(tmp_path, forward):
    layers = {"layer": nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), "head": nn.Linear(8, 1)}
    eager, archive = saved(tmp_path, forward, Dim("width", max=12), places=nn.Embedding(12, 8), **layers)
    model = exports.load(archive)
    assert (model.signature.dense[0].width, model.signature.dense[0].ids) == (Width("w0", 1, 12), 30)
    assert model.signature.shapes.rows_independent
    assert not model.report.warnings
    assert (model.signature.outputs[0].shape == (-1,)) == (forward is by_place)
    for width in (1, 2, 5, 6, 12):
        parts = [{"h": torch.randint(30, (rows, width)), "item": torch.randint(30, (rows,))} for rows in (1, 3)]
        bodies = [{"inputs": {name: column.numpy() for name, column in part.items()}} for part in parts]
        for part, found in zip(parts, exports.score(model, *bodies), strict=True):
            assert_close(found["output"], eager(**part), 1e-4)


@pytest.mark.parametrize(
    ("branch", "width"),
    [(lambda w: w % 2 == 0, None), (lambda w: w != 3, Width("w0", 4)), (lambda w: w != 20_000, Width("w0", 2, 19_999))],
)
def test_a_width_at_which_the_model_takes_another_branch_is_refused(tmp_path, branch, width):
    _, archive = saved(tmp_path, lambda m, h, item: mean(m, h, item) * (1 if branch(h.shape[1]) else -1))
    assert exports.load(archive).signature.dense[0].width == width


def test_rows_that_see_each_other_still_run_alone(tmp_path):
    _, archive = saved(tmp_path, lambda m, h, item: mean(m, h, item).softmax(0))
    assert not exports.load(archive).signature.shapes.rows_independent


def test_tied_widths_agree_and_a_length_is_held_to_the_requests_own_width(tmp_path):
    eager = Model(lambda m, h, w, n: (m.e(h).sum(2) * w[:, 1:]).gather(1, n[:, None] - 1), e=nn.Embedding(30, 8))
    example, width = {"h": torch.ones(3, 4).long(), "w": torch.ones(3, 5), "n": torch.ones(3).long()}, Dim("w", min=2)
    shapes = {"h": {0: FREE, 1: width}, "w": {0: FREE, 1: width + 1}, "n": {0: FREE}}
    with serrate.load(exports.save(tmp_path / "m.pt2", eager, example, shapes)) as model:
        row = {"h": list(range(20)), "w": [0.5] * 21, "n": 20}
        expected = eager(**{name: torch.tensor([cell]) for name, cell in row.items()})
        assert_close(model.predict(instances=[row])["output"], expected)
        with pytest.raises(InvalidRequest, match="needs 21"):
            model.predict(instances=[row | {"w": [0.5] * 20}])
        with pytest.raises(IdOutOfRange):
            model.predict(instances=[{"h": [1, 2], "w": [1, 1, 1], "n": 3}])


@pytest.mark.slow
def test_a_request_is_padded_to_its_own_longest_list_whatever_else_is_being_scored(tmp_path):
    eager, archive = saved(tmp_path, mean)
    (tmp_path / "m.toml").write_text('features.h.pad = "left"')
    rows = [{"h": list(range(1, length + 1)), "item": 3} for length in range(9)]
    expected = [eager(torch.tensor([[0] * (2 - len(row["h"])) + row["h"]]), torch.tensor([3])) for row in rows]
    with serving(archive) as server, ThreadPoolExecutor(16) as threads:
        answers = threads.map(lambda row: server.predict({"instances": [row]}), rows * 20)
        for answer, scores in zip(answers, expected * 20, strict=True):
            assert_close(answer["output"], scores)
        page = server.client.get("/models/m").json()
        assert page["features"]["h"]["rules"] == {"pad": "left", "pad_id": 0}
        assert page["features"]["h"]["width"] == {"symbol": "w0", "min": 2, "max": None, "step": 1}
        server.predict(page["example"])
    lines = subprocess.check_output(
        [*SERRATE, "predict", archive, "-"], input="\n".join(map(json.dumps, rows)), text=True
    )
    assert_close([json.loads(line)["outputs"]["output"] for line in lines.splitlines()], torch.cat(expected))
