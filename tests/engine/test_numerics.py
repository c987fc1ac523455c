"""Models whose scores a careless rewrite or kernel would move, and the checks that would see that."""

import math

import msgspec
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import serrate
from serrate.compiler.load import load
from serrate.compiler.passes import splitting
from serrate.core.profile import Dense, Profile
from serrate.core.rows import Column
from serrate.core.settings import Settings
from serrate.engine.backends.onnx import rules
from serrate.errors import LoadError
from serrate.graph.scores import TOLERANCE, agree
from serrate.repository.layout import PROFILE_SUFFIX
from serrate.repository.steps import job_of
from tests import exports
from tests.engine.test_differential import forced

NOW, WIDTH = 1_790_000_000, 30


class Model(nn.Module):
    """`function` gives WIDTH numbers, which one layer hands on unchanged, so that a back end has a product to take."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.same, self.triple = (
            function,
            nn.Linear(WIDTH, WIDTH, bias=False),
            nn.Linear(3 * WIDTH, WIDTH),
        )
        self.same.weight.data = torch.eye(WIDTH)
        self.triple.weight.data[:, : 2 * WIDTH] *= 1e-9

    def forward(self, a, b):
        return self.same(self.function(a, b, self))


def rows(*numbers, dtype=torch.float32):
    return torch.tensor([[number] * WIDTH for number in numbers], dtype=dtype)


def wide(column):
    return column.unsqueeze(1).expand(-1, WIDTH)


def centred(a):
    return a - a.mean(1, keepdim=True)


TIMES, EARLIER = rows(NOW, NOW + 128, NOW + 256), rows(NOW - 128, NOW - 384, NOW + 128)
ONE_ZERO = TIMES.index_fill(1, torch.tensor([7]), 0)
CASES = {
    "a sentinel beside a gate": (lambda a, b, _: b * a + (1 - b) * -1e9 * a, rows(0.3, 0.7, 0.2), rows(1, 0, 1)),
    "a difference beside its terms": (lambda a, b, own: own.triple(torch.cat([a, b, a - b], 1)), TIMES, EARLIER),
    "an offset after a layer": (lambda a, b, own: (own.same(a) - NOW) * 1e-3, TIMES, EARLIER),
    "an offset before a sum": (lambda a, b, _: wide((a + -float(NOW)).sum(1)), TIMES, EARLIER),
    "logarithms of rare events": (lambda a, b, _: (a.sigmoid() + 1e-12).log(), rows(-17, -20, -25), EARLIER),
    "tiny probabilities": (lambda a, b, _: a.sigmoid() + F.silu(a) + F.elu(b), rows(-17, -20, -60), rows(-1e-9, 0, 0)),
    "a mean at a threshold": (lambda a, b, _: wide((a.mean(1) > b[:, 0]).float()), rows(3, 7, 11), rows(3, 7, 11)),
    "buckets of time": (lambda a, b, _: (a.log() / math.log(2)).long().float(), rows(2**13, 2**15, 2**26), EARLIER),
    "a missing time": (lambda a, b, _: (a // 86400).float(), rows(-(2**63), -1, NOW, dtype=torch.int64), EARLIER),
    "a NaN among the largest": (lambda a, b, _: wide((a / a).amax(1)), ONE_ZERO, EARLIER),
    "a NaN among the least": (lambda a, b, _: wide((a / a).min(1).values), ONE_ZERO, EARLIER),
    "a flat row's layer norm": (lambda a, b, _: F.layer_norm(a, [WIDTH]), rows(19.99, NOW, 3), EARLIER),
    "a flat row's deviation": (lambda a, b, _: wide(a.std(1)), rows(19.99, NOW, 3), EARLIER),
    "a rare event's worth": (
        lambda a, b, own: own.triple((a.sigmoid() * b).repeat(1, 3)),
        rows(-15, -17, -19),
        EARLIER,
    ),
    "a flat row's masked mean": (
        lambda a, b, _: ((a - (a * b).sum(1, keepdim=True) / b.sum(1, keepdim=True)) * 1e6).tanh(),
        *(rows(57.99, 0.1, 19.99), rows(1, 1, 1)),
    ),
    "a flat row's spelled norm": (
        lambda a, b, _: centred(a) / (centred(a).pow(2).mean(1, keepdim=True) + 1e-12).sqrt(),
        *(rows(19.99, 0.1, 3), EARLIER),
    ),
}


def saved(tmp_path, case):
    function, a, b = CASES[case]
    return (model := Model(function)), exports.save(tmp_path / "model.pt2", model, {"a": a, "b": b})


@pytest.mark.parametrize("case", CASES)
def test_each_back_end_that_takes_it_gives_the_eager_models_scores(tmp_path, case):
    (model, path), (_, a, b), took = saved(tmp_path, case), CASES[case], []
    for backend in ("eager", "native", "onnx"):
        if not (loaded := forced(path, backend)):
            continue
        took.append(backend)
        (found,) = exports.score(loaded, {"inputs": {"a": a.tolist(), "b": b.tolist()}})
        atol = 1e-4 * ("difference" in case or "worth" in case)  # only there are sums of terms of both signs
        np.testing.assert_allclose(found["output"], model(a, b).detach(), rtol=1e-5, atol=atol, err_msg=backend)
        assert not [note for note in loaded.report.notes if note.warning]
    assert "onnx" in took


def test_wild_rows_undo_a_pass_that_cancels_large_terms(tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "small_values", lambda program, asked: set(asked))
    notes = exports.load(saved(tmp_path, "a difference beside its terms")[1]).report.notes
    assert "the pass split_layers was undone, as it gave other scores" in [note.text for note in notes]


def test_a_delta_may_not_make_a_folded_difference_large(tmp_path):
    def forward(m, a, b):
        first, second = m.table(a), m.table(b)
        return m.layer(torch.cat([first, second, first - second], 1)) + m.other(a)

    def scores_after(table, number):
        rows = torch.full((2, 8), float(number))
        serrate.export_delta(tmp_path / "deltas/1", {f"{table}.weight": ([0, 1], rows)}, base=path)
        getattr(model, table).weight.data[:2] = rows
        return serrate.load(path, device="cpu").predict(inputs={name: ids.tolist() for name, ids in given.items()})

    torch.manual_seed(0)
    model = exports.Model(forward, table=nn.Embedding(9, 8), other=nn.Embedding(9, 8), layer=nn.Linear(24, 8))
    model.layer.weight.data[:, :16] *= 1e-9
    path = exports.save(tmp_path / "model.pt2", model, given := {"a": torch.arange(3), "b": torch.arange(3) + 1})
    exported = model.other.weight.data.clone()
    exports.assert_close(scores_after("other", 1e8)["output"], model(**given))
    model.other.weight.data = exported
    exports.assert_close(scores_after("table", 100)["output"], model(**given))
    with pytest.raises(LoadError, match="takes none beyond 256"):
        scores_after("table", 1e8)


def test_wild_rows_drop_a_route_that_loses_tiny_probabilities(tmp_path, monkeypatch):
    monkeypatch.setitem(rules._RULES, "sigmoid", lambda graph, node, x: graph.call("Sigmoid", graph.of(x)))
    with pytest.raises(LoadError, match="it gave other scores"):
        exports.load(saved(tmp_path, "logarithms of rare events")[1], backend="onnx")


@pytest.mark.parametrize("source", ["nothing", "example", "profile"])
def test_wild_rows_have_the_magnitudes_of_the_example_and_of_the_profile(tmp_path, source):
    huge = torch.full((3, WIDTH), 3e21)  # larger than any that are made up
    a = huge if source == "example" else torch.rand(3, WIDTH)
    path = serrate.export(
        Model(lambda a, b, m: a + b).eval(), {"a": a, "b": torch.rand(3, WIDTH)}, tmp_path / "model.pt2"
    )
    if source == "profile":
        profile = Profile(1, 0, 0, 0, 1, 0, 1, [], {}, {"a": Dense(0.0, 3e21)})
        path.with_suffix(PROFILE_SUFFIX).write_bytes(msgspec.json.encode(profile))
    loaded = load(job_of(path, Settings(device="cpu")))
    largest = max(check.rows.dense[0].max() for check in loaded.opened.checks[0])
    assert (1e21 <= largest <= 1e22) == (source != "nothing")


@pytest.mark.parametrize(
    ("found", "agrees"),
    [([0.5, 0.25, -1e9 + 640], True), ([0.0, 0.25, -1e9], False), ([0.5, math.nan, -1e9], False)],
)
def test_a_sentinel_excuses_no_other_score(found, agrees):
    expected, found = ({"score": Column(np.float32(scores))} for scores in ([0.5, 0.25, -1e9], found))
    assert agree(expected, found, TOLERANCE) == agrees
