"""Filters and blends on the columns that files really have. `tests/engine/retrieval/` holds them to a plain sort."""

from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import serrate
from serrate.errors import InvalidRequest
from tests.repository.items import shop
from tests.repository.items.shop import USER

COLUMNS = {
    "item": [1, 2, 3],
    "size": [[0.0, 1.0]] * 3,
    "tags": [[1], [], [1, 2]],
    "brand": pa.array(["x", None, "007"]).dictionary_encode(),
    "price": pa.array([19.99, float("nan"), 5], pa.float32()),
    "cost": [Decimal("19.99"), None, Decimal("5.00")],
    "stock": pa.array([0, 255, None], pa.uint8()),
    "new": [True, False, None],
    "added": [datetime(2026, 1, 1, 12, tzinfo=UTC), datetime(2026, 6, 1, tzinfo=UTC), None],
    "day": [date(2026, 1, 1), date(2026, 1, 2), None],
    "genres": [["a", "b"], ["b", "é"], None],
    "nothing": [None] * 3,
}
CSV = """item;size;tags;Brand;price;cost;stock;new;added;day;genres;nothing
1;[0, 1];[1];x;19,99;19.99;0;TRUE;2026-01-01T12:00:00Z;2026-01-01;"[""a"", ""b""]";
2;[0, 1];[];;;;255;FALSE;2026-06-01T00:00:00Z;2026-01-02;"[""b"", ""é""]";
3;[0, 1];[1, 2];007;5;5.00;;;;;;
"""
TOML = f"[items]\nkey = 'item'\nfile = 'items.EXTENSION'\nattributes = {list(COLUMNS)[3:]}\n"


@pytest.fixture(scope="module", params=["parquet", "csv"])
def predictor(request, archive, tmp_path_factory):
    path = shop.write_shop(archive, folder := tmp_path_factory.mktemp("filters"))
    pq.write_table(pa.table(COLUMNS), folder / "items.parquet")
    (folder / "items.csv").write_text(CSV)
    (folder / "model.toml").write_text(TOML.replace("EXTENSION", request.param))
    return serrate.load(path, device="cpu")


@pytest.mark.parametrize(
    ("filter", "keys"),
    [
        ({}, {1, 2, 3}),
        ({"brand": "007"}, {3}),
        ({"brand": []}, set()),
        ({"brand": {"not": ["x", "unheard of"]}}, {2, 3}),
        ({"price": {"min": 19.99, "max": 19.99}}, {1}),
        ({"price": {"max": 1e300, "min": None}}, {1, 3}),
        ({"price": {"not": 5}}, {1, 2}),
        ({"cost": [19.99, 5]}, {1, 3}),
        ({"stock": {"min": -1, "max": 2**70}}, {1, 2}),
        ({"stock": {"min": 0.5}}, {2}),
        ({"stock": np.array([-1, 0, 511])}, {1}),
        ({"stock": {"max": -1}}, set()),
        ({"new": False}, {2}),
        ({"new": {"not": True}}, {2, 3}),
        ({"added": {"min": "2026-01-01T13:00:00+01:00", "max": "2026-03-01"}}, {1}),
        ({"day": {"max": "2026-01-01"}}, {1}),
        ({"genres": ["a", "c"]}, {1}),
        ({"genres": "e\u0301"}, {2}),
        ({"genres": {"not": "a"}}, {2, 3}),
        ({"tags": 1, "item": {"min": 2}}, {3}),
        ({"nothing": "x"}, set()),
        ({"nothing": {"not": 1}}, {1, 2, 3}),
    ],
    ids=str,
)
def test_a_filter_keeps_the_same_items_in_a_retrieval_and_among_candidates(predictor, filter, keys):
    for sent in ({"items": "all"}, {"inputs": {"item": [3, 2, 1]}}):
        assert set(predictor.predict(shared=USER, top_k=9, rank_by="dot", filter=filter, **sent)["items"]) == keys


@pytest.mark.parametrize(
    ("filter", "keys"),
    [
        ({}, {1, 40}),
        ({"new": True}, {1}),
        ({"new": {"not": True}}, {40}),
        ({"item": [40]}, {40}),
        ({"item": {"max": 9}}, {1}),
    ],
)
def test_a_candidate_that_is_not_stored_has_its_own_key_and_nulls(predictor, filter, keys):
    rows = [{"item": "40", "tags": [], "size": [0, 0]}, {"item": 1}]
    assert set(predictor.predict(shared=USER, instances=rows, top_k=2, rank_by="dot", filter=filter)["items"]) == keys


@pytest.mark.parametrize(
    ("sent", "path"),
    [
        ({"filter": ["new"]}, "filter"),
        ({"filter": {"bramd": "x"}}, "filter.bramd"),
        ({"filter": {"age": 1}}, "filter.age"),
        ({"filter": {"brand": 7}}, "filter.brand"),
        ({"filter": {"brand": None}}, "filter.brand"),
        ({"filter": {"brand": {}}}, "filter.brand"),
        ({"filter": {"brand": {"min": "a"}}}, "filter.brand.min"),
        ({"filter": {"brand": {"not": ["x", ["y"]]}}}, "filter.brand.not[1]"),
        ({"filter": {"price": {"below": 1}}}, "filter.price.below"),
        ({"filter": {"price": {"min": "5"}}}, "filter.price.min"),
        ({"filter": {"price": [1, float("nan")]}}, "filter.price[1]"),
        ({"filter": {"stock": True}}, "filter.stock"),
        ({"filter": {"new": 1}}, "filter.new"),
        ({"filter": {"added": {"min": "yesterday"}}}, "filter.added.min"),
        ({"filter": {"item": "one"}}, "filter.item"),
        ({"filter": {}, "top_k": None, "rank_by": None}, "top_k"),
        ({"rank_by": {}}, "rank_by"),
        ({"rank_by": {"dot": 0}}, "rank_by"),
        ({"rank_by": {"dot": 1, "vector": 1}}, "rank_by.vector"),
        ({"rank_by": {"dot": "1"}}, "rank_by.dot"),
        ({"rank_by": {"dot": float("inf")}}, "rank_by.dot"),
    ],
    ids=str,
)
def test_a_wrong_filter_or_blend_has_its_path(predictor, sent, path):
    for rows in ({"items": "all"}, {"inputs": {"item": [1]}}):
        with pytest.raises(InvalidRequest) as caught:
            predictor.predict(**{"shared": USER, "top_k": 1, "rank_by": "dot"} | rows | sent)
        assert caught.value.path == path


def test_a_delta_may_come_from_pandas_with_other_types_than_the_files(archive, tmp_path):
    path = shop.write_shop(archive, tmp_path)
    pq.write_table(pa.table(COLUMNS), tmp_path / "items.parquet")
    (tmp_path / "model.toml").write_text(TOML.replace("EXTENSION", "parquet"))
    changes = [
        pd.DataFrame({"item": [2], "brand": ["y"], "price": [19.99], "stock": [1000], "genres": ["c"]}).set_index(
            "item"
        ),
        pd.DataFrame(
            {"item": [3, 1], "stock": [0.5, None], "nothing": ["z", None], "added": pd.to_datetime(["2027", "2020"])}
        ),
    ]
    for number, frame in enumerate(changes):
        serrate.export_delta(tmp_path / f"deltas/{number}", items=frame)
    predictor = serrate.load(path, device="cpu")
    for filter, keys in [
        ({"brand": ["x", "y"], "price": 19.99}, {1, 2}),
        ({"stock": {"min": 0.5}}, {2, 3}),
        ({"genres": "c"}, {2}),
        ({"nothing": "z", "added": {"min": "2026-12-31"}}, {3}),
    ]:
        assert set(predictor.predict(shared=USER, items="all", top_k=9, rank_by="dot", filter=filter)["items"]) == keys
