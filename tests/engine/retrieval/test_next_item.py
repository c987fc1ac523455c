"""Models that return a score for every item, as they are written."""

import pandas as pd
import pytest
import torch
from torch import nn
from torch.export import Dim

import serrate
from serrate.core import extension
from serrate.core.settings import Settings
from serrate.errors import InvalidRequest
from tests import exports
from tests.exports import assert_close
from tests.repository.following import Following

COUNT, HISTORY = 37, [0, 4, 9]
WORDS = ["<pad>", *(f"sku-{at}" for at in range(1, COUNT))]
RULES = '[features.history]\nvocabulary = "words.txt"\npad = "left"\n'
ITEMS = '[items]\noutput = "output"\nkey = "history"\n'
PRODUCTS = {
    "RecBole": lambda m, user: torch.matmul(user, m.items.weight.transpose(0, 1)),
    "without a mask token": lambda m, user: user @ m.items.weight[:-1].t() + m.head.bias[:-1],
    "cut after the product": lambda m, user: m.tied(user)[:, :-1],
    "a tied layer": lambda m, user: m.tied(user),
    "the last position's": lambda m, user: (torch.stack([-user, user], 1) @ m.items.weight.T)[:, -1],
    "einsum": lambda m, user: torch.einsum("bd,nd->bn", user, m.items.weight).div(0.5).sigmoid(),
    "scaled for each user": lambda m, user: (user[:, None] @ m.items.weight.T)[:, 0] / user.norm(dim=1, keepdim=True),
}
OTHERS = {
    "a layer of its own": lambda m, user: m.head(user),
    "normalised": lambda m, user: user @ nn.functional.normalize(m.items.weight).T,
    "softmax": lambda m, user: m.head(user).softmax(1),
}


def model(head):
    torch.manual_seed(0)
    layers = {"head": nn.Linear(8, COUNT), "tied": nn.Linear(8, COUNT)}
    module = exports.Model(
        lambda m, history: head(m, m.items(history).mean(1).tanh()), items=nn.Embedding(COUNT, 8, 0), **layers
    )
    module.tied.weight = module.items.weight
    return module.requires_grad_(False)


def export(folder, module, dynamic=True):
    return exports.save(folder / "model.pt2", module, {"history": torch.tensor([HISTORY] * 4)}, dynamic)


def assert_ranked(predictor, module, history=HISTORY):
    scores = module(torch.tensor([history]))[0]
    order = [at for at in scores.argsort(descending=True).tolist() if at not in (0, 4)]
    found = predictor.predict(shared={"history": history}, items="all", top_k=100, exclude=[4])
    assert found["items"].tolist() == order
    assert_close(found["output"], scores[order])
    assert_close(predictor.predict(inputs={"history": [history]})["output"][0], scores)


@pytest.mark.parametrize("name", [*PRODUCTS, *OTHERS])
def test_its_columns_are_ranked_with_no_configuration_and_a_tied_table_takes_deltas(tmp_path, linear_scans, name):
    path = export(tmp_path, module := model((PRODUCTS | OTHERS)[name]))
    assert_ranked(predictor := serrate.load(path, device="cpu"), module)
    if name == "softmax":  # so that torch's profiler sees its whole product
        predictor = Following(path, Settings(device="cpu", native=False))
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        predictor.predict(shared={"history": HISTORY}, items="all", top_k=1, filter={"item": [5, 6]})
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    shapes = [shape for event in products for shape in event.input_shapes]
    assert bool(linear_scans) == (name != "softmax" and not extension.NO_KERNELS)
    assert ([2, 8] in shapes) == (name != "softmax" and not linear_scans)
    assert ([8, COUNT] in shapes) == (name == "softmax")
    if name in PRODUCTS:
        module.items.weight[[4, 20, COUNT - 1]] = rows = 3 * torch.randn(3, 8)
        serrate.export_delta(tmp_path / "deltas/1", {"items.weight": ([4, 20, COUNT - 1], rows)})
        assert_ranked(serrate.load(path, device="cpu"), module)


@pytest.mark.parametrize("rows", [slice(None), slice(-1)], ids=["whole", "part"])
def test_a_layer_that_is_tied_by_its_data_takes_deltas_too(tmp_path, rows):
    module = model(lambda m, user: m.head(user))
    module.head.weight.data, module.head.bias = module.items.weight.data[rows], None
    path = export(tmp_path, module)
    module.items.weight[[4, 20]] = changed = 3 * torch.randn(2, 8)
    serrate.export_delta(tmp_path / "deltas/1", {"items.weight": ([4, 20], changed)})
    assert_ranked(serrate.load(path, device="cpu"), module)


@pytest.mark.parametrize("dynamic", [False, {"history": {0: Dim.AUTO, 1: Dim.AUTO}}], ids=["fixed", "free width"])
def test_any_export_is_ranked(tmp_path, dynamic):
    predictor = serrate.load(export(tmp_path, module := model(PRODUCTS["RecBole"]), dynamic), device="cpu")
    assert_ranked(predictor, module, [1, 2, 3, 4, 5] if dynamic else HISTORY)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return export(tmp_path_factory.mktemp("next"), model(PRODUCTS["RecBole"]))


@pytest.fixture
def load(archive, tmp_path):
    def load(toml, csv=None):
        (tmp_path / "model.pt2").hardlink_to(archive)
        (tmp_path / "words.txt").write_text("\n".join(WORDS))
        (tmp_path / "model.toml").write_text(toml + ((csv and 'file = "items.csv"\nattributes = ["price"]') or ""))
        (tmp_path / "items.csv").write_text(csv or "")
        return serrate.load(tmp_path / "model.pt2", device="cpu")

    return load


def best_words():
    scores = model(PRODUCTS["RecBole"])(torch.tensor([HISTORY]))[0]
    return [WORDS[at] for at in scores.argsort(descending=True).tolist() if at]


def test_keys_are_spelled_as_the_features_ids_are(load):
    found = load(RULES + ITEMS).predict(
        shared={"history": ["sku-4", "sku-9"]}, items="all", top_k=99, exclude=["sku-9"]
    )
    assert found["items"].tolist() == [word for word in best_words() if word != "sku-9"]


def test_with_a_file_only_its_items_are_ranked_and_none_as_another(load, tmp_path):
    load(RULES + "fallback_id = 1\n" + ITEMS, "history,price\nsku-7,5\nnew,6\n<pad>,7\nsku-30,8\nsku-2,9\n")
    serrate.export_delta(tmp_path / "deltas/1", items=pd.DataFrame({"history": ["new", "sku-2"], "price": [1.5, 1.5]}))
    predictor, user = serrate.load(tmp_path / "model.pt2", device="cpu"), {"history": ["sku-4", "sku-9"]}
    found = predictor.predict(shared=user, items="all", top_k=99)["items"].tolist()
    assert found == [word for word in best_words() if word in ("sku-7", "sku-30", "sku-2")]
    assert predictor.predict(shared=user, items="all", top_k=9, filter={"price": 1.5})["items"].tolist() == ["sku-2"]


@pytest.mark.parametrize(
    ("toml", "csv", "cause"),
    [
        (RULES + ITEMS, "history,price\nsku-7,5\nnew,6\n", "row 2, history: 'new' is not in the vocabulary.*drop"),
        (RULES + 'out_of_range = "drop"\n' + ITEMS, "history,price\nnew,6\n", "'new' is not in the vocabulary"),
        (RULES + ITEMS, "history\nsku-7\n", "no column 'price', which is among the attributes"),
        (ITEMS.replace('"output"', '"logits"'), None, "items.output: .* the model has 'output'"),
        ('[features.history]\nhash = "xxh64"\n' + ITEMS, None, "items.file: 'history' is hashed"),
        (ITEMS + 'attributes = ["a"]', None, "items.file: attributes are columns of a file"),
        ('[items]\nkey = "history"\nfile = "items.csv"', None, "name it as `output`"),
    ],
)
def test_rules_that_do_not_fit_name_the_cause(load, toml, csv, cause):
    with pytest.raises(serrate.ConfigError, match=cause):
        load(toml, csv)


def test_rows_of_users_have_no_top_k(load):
    with pytest.raises(InvalidRequest, match="send 'items'"):
        load("format = 1").predict(inputs={"history": [HISTORY]}, top_k=3)
