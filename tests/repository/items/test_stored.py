"""Stored items, top-k and retrieval, through `serrate.load`."""

import numpy as np
import pandas as pd
import pytest
import torch
import xxhash

import serrate
from serrate.core.settings import Settings
from serrate.errors import IdOutOfRange, InvalidRequest, TooLarge
from tests import exports
from tests.exports import assert_close
from tests.repository.following import Following
from tests.repository.items import shop
from tests.repository.items.shop import ITEMS, USER, eager

KEYS = [item["item"] for item in ITEMS]
UNKNOWN = min({*range(50)} - {*KEYS})


@pytest.fixture(scope="module")
def predictor(archive, tmp_path_factory):
    return serrate.load(shop.write_shop(archive, tmp_path_factory.mktemp("stored")), device="cpu", batch_rows=16)


def assert_scores(found, expected):
    for name, scores in expected.items():
        assert_close(found[name], scores)


@pytest.mark.parametrize(
    "sent",
    [
        {"inputs": {"item": KEYS}},
        {"inputs": {"item": np.array(KEYS), "size": None}},
        {"inputs": pd.DataFrame({"item": KEYS})},
        {"instances": [{"item": str(key), "tags": None} for key in KEYS]},
    ],
)
def test_keys_alone_give_the_scores_of_whole_rows(predictor, sent):
    assert_scores(predictor.predict(shared=USER, **sent), eager())


def test_a_value_in_the_request_wins_row_by_row_and_a_whole_row_needs_no_stored_item(predictor):
    sent = [{"tags": []}, {}, {"size": [9.0, 9.0]}, {"item": UNKNOWN, "tags": [1], "size": [0.0, 2.0]}]
    expected = eager([item | own for item, own in zip(ITEMS[1:], sent, strict=False)])
    rows = [{"item": key} | own for key, own in zip(KEYS[1:], sent, strict=False)]
    assert_scores(predictor.predict(shared=USER, instances=rows), expected)
    columns = {name: [row.get(name) for row in rows] for name in ("item", "tags", "size")}
    assert_scores(predictor.predict(shared=USER, inputs=columns), expected)
    found = predictor.predict(shared=USER | {"tags": [8]}, inputs={"item": KEYS})
    assert_scores(found, eager([item | {"tags": [8]} for item in ITEMS]))


@pytest.mark.parametrize(
    ("sent", "path"),
    [
        ({"inputs": {"item": [0, UNKNOWN]}}, "inputs.item[1]"),
        ({"instances": [{"item": 0}, {"item": UNKNOWN, "tags": []}]}, "instances[1].item"),
        ({"inputs": {"item": [0, 50]}}, "inputs.item[1]"),
        ({"inputs": {"item": [0, 3], "tags": [None, [9]]}}, "inputs.tags[1][0]"),
    ],
)
def test_an_unknown_key_or_a_bad_value_is_refused_with_its_path(predictor, sent, path):
    with pytest.raises(IdOutOfRange) as caught:
        predictor.predict(shared=USER, **sent)
    assert caught.value.path == path


@pytest.mark.parametrize(
    ("rules", "key", "item"),
    [
        ("features.item.fallback_id = 6", UNKNOWN, ITEMS[2]),
        ("features.item.fallback_id = 6", 999, ITEMS[2]),
        ('features.item.out_of_range = "modulo"', 56, ITEMS[2]),
        (
            f"[features]\nitem.fallback_id = {UNKNOWN}\nsize.default = 1",
            99,
            {"item": UNKNOWN, "tags": [], "size": [1.0] * 2},
        ),
    ],
)
def test_an_unknown_key_follows_the_keys_rule(load, rules, key, item):
    predictor = load(rules)
    for spelled in (key, str(key)):  # for each reader
        assert_scores(predictor.predict(shared=USER, inputs={"item": [0, spelled]}), eager([ITEMS[0], item]))


@pytest.mark.parametrize(
    ("rules", "spell", "id_of"),
    [
        ('hash = "xxh64"', "sku-{}".format, lambda key: xxhash.xxh64_intdigest(key.encode()) % 50),
        ('out_of_range = "modulo"', lambda at: 2**62 + at, lambda key: key % 50),
        ('base = 16\nout_of_range = "modulo"', "{:x}".format, lambda key: int(key, 16) % 50),
    ],
)
def test_keys_of_a_large_catalogue_are_found_and_a_wrong_one_is_refused(load, rules, spell, id_of):
    items = [ITEMS[at % len(ITEMS)] | {"item": spell(at)} for at in range(5000)]
    predictor, chosen = load(f"[features.item]\n{rules}", items), items[::-9]
    keys = [item["item"] for item in chosen]
    found = predictor.predict(shared=USER, inputs={"item": keys})
    assert_scores(found, eager([item | {"item": id_of(item["item"])} for item in chosen]))
    with pytest.raises(InvalidRequest) as caught:
        predictor.predict(shared=USER, inputs={"item": [*keys[:300], 0.5, *keys]})
    assert caught.value.path == "inputs.item[300]"


def test_keys_that_hash_to_one_id_keep_their_own_features(load):
    named = [item | {"item": f"sku-{at}"} for at, item in enumerate(ITEMS)]
    hashed = [item | {"item": xxhash.xxh64_intdigest(item["item"].encode()) % 50} for item in named]
    assert len({item["item"] for item in hashed}) < len(hashed)
    predictor, expected = load('features.item.hash = "xxh64"', named), eager(hashed)
    assert_scores(predictor.predict(shared=USER, inputs={"item": [item["item"] for item in named]}), expected)
    first, second = (f"sku-{at}" for at in expected["dot"].topk(2).indices.tolist())
    found = predictor.predict(shared=USER, items="all", top_k=1, rank_by="dot", exclude=[first, "gone"])
    assert found["items"].tolist() == [second]


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([*ITEMS, ITEMS[1]], "row 41: item 3 is also in row 2"),
        ([ITEMS[0], ITEMS[1] | {"tags": [9]}], "row 2, tags: id 9 is outside"),
        ([ITEMS[0], ITEMS[1] | {"size": None}], "row 2, size: .* is required"),
        ([ITEMS[0], ITEMS[1] | {"item": None}], "row 2: give exactly one 'item'"),
        ([{"item": 1, "tagz": [1]}], "column 'tagz'.*'tags'"),
        ([{"size": [1.0, 1.0]}], "no column 'item'"),
    ],
)
def test_a_bad_file_names_the_row_and_the_cause(load, items, cause):
    with pytest.raises(serrate.ConfigError, match=cause):
        load(items=items)


def test_top_k_spans_the_pieces_of_a_split_request(predictor):
    found, expected = predictor.predict(shared=USER, inputs={"item": KEYS}, top_k=5, rank_by="head"), eager()
    order = expected["head"].topk(5).indices
    assert found["indices"].tolist() == order.tolist()
    assert_scores(found, {name: scores[order] for name, scores in expected.items()})


@pytest.mark.parametrize("output", ["dot", "cosine", "bmm", "head"])
@pytest.mark.parametrize("top_k", [1, 7, 100])
def test_retrieval_gives_the_eager_models_best_items(predictor, output, top_k):
    expected = eager()
    first, *order = expected[output].flatten().argsort(descending=True).tolist()
    found = predictor.predict(shared=USER, items="all", top_k=top_k, rank_by=output, exclude=[KEYS[first], 10**9])
    assert found["items"].tolist() == [KEYS[at] for at in order[:top_k]]
    assert_scores(found, {name: scores[order[:top_k]] for name, scores in expected.items()})


@pytest.mark.parametrize("output", ["dot", "cosine", "bmm"])
def test_two_towers_cost_one_user_tower_and_one_matrix_product(archive, tmp_path, output):
    """Without the extension, so that torch's profiler sees it all."""
    predictor = Following(shop.write_shop(archive, tmp_path), Settings(device="cpu", native=False))
    with torch.profiler.profile(acc_events=True) as profile:
        predictor.predict(shared=USER, items="all", top_k=3, outputs=[output])
    calls = [event.name for event in profile.events()]
    assert (calls.count("aten::linear"), calls.count("aten::mm")) == (1, 1)


def test_only_a_product_may_rank_more_items_than_a_request_may_have_rows(load):
    predictor = load(max_rows=10)
    assert len(predictor.predict(shared=USER, items="all", top_k=3, rank_by="dot")["items"]) == 3
    with pytest.raises(TooLarge, match="40 stored items"):
        predictor.predict(shared=USER, items="all", top_k=3, rank_by="head")


def test_a_model_of_a_fixed_batch_retrieves_by_scoring_every_item(tmp_path):
    fixed = exports.Model(lambda m, item, x: m.table(item)[:, 0] * x, table=shop.model().items)
    archive = exports.save(tmp_path / "fixed.pt2", fixed, {"item": torch.arange(4), "x": torch.ones(4)}, dynamic=False)
    predictor = serrate.load(shop.write_shop(archive, tmp_path, items=[{"item": key} for key in KEYS]), device="cpu")
    order = [KEYS[at] for at in fixed(torch.tensor(KEYS), -2.0).argsort(descending=True)]
    found = predictor.predict(shared={"x": -2}, items="all", top_k=3, exclude=order[:1])
    assert found["items"].tolist() == order[1:4]


@pytest.mark.parametrize(
    ("sent", "path"),
    [
        ({"inputs": {"item": [0]}, "top_k": 1}, "rank_by"),
        ({"inputs": {"item": [0]}, "top_k": 1, "rank_by": "vector"}, "rank_by"),
        ({"inputs": {"item": [0]}, "top_k": 0, "rank_by": "dot"}, "top_k"),
        ({"inputs": {"item": [0]}, "rank_by": "dot"}, "top_k"),
        ({"inputs": {"item": [0]}, "exclude": [0]}, "exclude"),
        ({"items": "all"}, "top_k"),
        ({"items": [0], "top_k": 1}, "items"),
        ({"items": "all", "top_k": 1, "inputs": {}}, "inputs"),
        ({"items": "all", "top_k": 1, "rank_by": "dot", "exclude": [0, "x"]}, "exclude[1]"),
        ({"items": "all", "top_k": 1, "shared": USER | {"tags": []}}, "shared.tags"),
    ],
)
def test_a_wrong_ranking_names_its_field(predictor, sent, path):
    with pytest.raises(InvalidRequest) as caught:
        predictor.predict(**{"shared": USER} | sent)
    assert caught.value.path == path


@pytest.mark.parametrize(
    "sent", [{"inputs": {"item": KEYS}}, {"inputs": {"item": KEYS}, "top_k": 3}, {"items": "all", "top_k": 3}]
)
def test_explain_shows_what_the_model_got_for_each_row_of_the_answer(predictor, sent):
    found = predictor.predict(shared=USER, outputs=["dot"], explain=True, **sent)
    order = eager()["dot"].topk(3).indices.tolist() if "top_k" in sent else range(len(ITEMS))
    rows = [USER | ITEMS[at] for at in order]
    assert found["model_inputs"] == {name: [row[name] for row in rows] for name in rows[0]}
