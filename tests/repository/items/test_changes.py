"""Deltas that change items. `tests/engine/retrieval/` holds their results to the eager model."""

import re
from datetime import date

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import serrate
from serrate.core.settings import Settings
from tests import exports
from tests.exports import assert_close
from tests.repository.following import Following
from tests.repository.items import shop
from tests.repository.items.shop import ITEMS, USER, eager

NEW = {"item": 20, "tags": [2], "size": [3.0, 4.0]}


def count(following):
    return len(following.predict(shared=USER, items="all", top_k=99, rank_by="dot")["items"])


@pytest.mark.parametrize(
    ("delta", "cause"),
    [
        (
            {"items": [{"item": 20, "tags": [1]}]},
            "row 1: no item has the key 20, and a new one needs every column, also 'size'",
        ),
        ({"items": [NEW, NEW]}, "row 2: item 20 is also in row 1"),
        ({"items": [NEW | {"tags": [9]}]}, "row 1, tags: id 9 is outside"),
        ({"items": [{"item": 0, "size": ["large"]}]}, "column 'size' holds list<.*string>"),
        ({"items": [{"item": 0, "sise": [1.0, 2.0]}]}, "column 'sise'.*'size'"),
        ({"items": [{"item": 0, "age": 1.0}]}, "column 'age', which the items file lacks"),
        ({"items": [{"tags": [1]}]}, "no column 'item', which is the key"),
        ({"items": [NEW], "remove": [20]}, "both changes and removes the item 20"),
        ({"remove": ["three"]}, "among the keys that it removes"),
    ],
)
def test_a_delta_whose_items_do_not_fit_changes_nothing_and_later_ones_wait(archive, tmp_path, delta, cause):
    following = Following(shop.write_shop(archive, tmp_path), Settings(device="cpu"))
    tables = {"history.weight": ([2], torch.ones(1, 16))}
    serrate.export_delta(tmp_path / "deltas/1", remove=[3, 10**6])
    serrate.export_delta(tmp_path / "deltas/2", tables, **delta | {"items": pd.DataFrame(delta.get("items", []))})
    serrate.export_delta(tmp_path / "deltas/3", remove=[6])
    assert re.search(f"deltas/2, so later ones wait: .*{cause}", following.apply_deltas())
    assert count(following) == len(ITEMS) - 1
    assert_close(following.predict(shared=USER, inputs={"item": [0]})["dot"], eager()["dot"][:1])
    (tmp_path / "deltas/2").unlink()
    assert (following.apply_deltas(), count(following)) == (None, len(ITEMS) - 2)


def test_changes_lie_over_a_new_file_and_go_with_their_delta(archive, tmp_path):
    following = Following(shop.write_shop(archive, tmp_path), Settings(device="cpu"))
    serrate.export_delta(tmp_path / "deltas/1", items=pd.DataFrame([{"item": 0, "tags": [5]}]))
    following.apply_deltas()
    shop.write_items(tmp_path, [item := ITEMS[0] | {"size": [7.0, 7.0]}])
    following.rebuild()
    assert_close(following.predict(shared=USER, inputs={"item": [0]})["dot"], eager([item | {"tags": [5]}])["dot"])
    (tmp_path / "deltas/1").unlink()
    following.apply_deltas()
    assert_close(following.predict(shared=USER, inputs={"item": [0]})["dot"], eager([item])["dot"])


def test_a_new_file_that_an_applied_delta_does_not_fit_waits_and_holds_up_no_delta(archive, tmp_path):
    path, settings = shop.write_shop(archive, tmp_path), Settings(device="cpu")
    serrate.export_delta(tmp_path / "deltas/1", items=pd.DataFrame([{"item": 0, "tags": [5]}]))
    following = Following(path, settings)
    shop.write_items(tmp_path, ITEMS[1:3])
    (tmp_path / "deltas").rename(tmp_path / "aside")
    new = Following(path, settings).revision
    (tmp_path / "aside").rename(tmp_path / "deltas")
    serrate.export_delta(tmp_path / "deltas/2", remove=[ITEMS[1]["item"]])
    finished = following.follow(new)
    assert re.match("the new items file waits.*deltas/1 does not fit it: .*no item has the key 0", *finished.skipped)
    assert (finished.broken, count(following)) == (None, len(ITEMS) - 1)
    (tmp_path / "deltas/1").unlink()
    assert (following.follow(new).skipped, count(following)) == ((), 1)


def with_attribute(archive, folder, column):
    path = shop.write_shop(archive, folder)
    pq.write_table(pa.Table.from_pylist(ITEMS).append_column("note", column), folder / "items.parquet")
    (folder / "model.toml").write_text('[items]\nkey = "item"\nfile = "items.parquet"\nattributes = ["note"]')
    return Following(path, Settings(device="cpu"))


@pytest.mark.parametrize("kind", [pa.date32(), pa.timestamp("s"), pa.timestamp("ms", "Europe/Paris")], ids=str)
def test_a_time_keeps_its_precision_whatever_the_files_is(archive, tmp_path, kind):
    following = with_attribute(archive, tmp_path, pa.array([date(2026, 1, 1)] * len(ITEMS)).cast(kind))
    for at, time in enumerate(["2026-03-01 12:00:00.000001", "2026-03-01 13:00:00.000001+01:00"]):
        changed = pd.DataFrame({"item": [ITEMS[at]["item"]], "note": [pd.Timestamp(time)]})
        serrate.export_delta(tmp_path / f"deltas/{at}", items=changed)
    serrate.export_delta(tmp_path / "deltas/2", items=pd.DataFrame(ITEMS[:3]).drop(columns="size"))
    assert not following.apply_deltas()
    filter = {"note": "2026-03-01T12:00:00.000001"}
    found = following.predict(shared=USER, items="all", top_k=9, rank_by="dot", filter=filter)
    assert set(found["items"].tolist()) == {item["item"] for item in ITEMS[:2]}


def test_a_column_of_nulls_keeps_the_type_that_it_first_gets(archive, tmp_path):
    following = with_attribute(archive, tmp_path, pa.nulls(len(ITEMS)))
    many = pd.DataFrame([NEW | {"note": "x" * 100_000}])  # too large for the next one to be merged with
    serrate.export_delta(tmp_path / "deltas/1", items=many)
    assert not following.apply_deltas()
    serrate.export_delta(tmp_path / "deltas/2", items=pd.DataFrame({"item": [0], "note": [5]}))
    assert "column 'note' holds int64" in following.apply_deltas()


def test_the_item_that_stands_in_for_unknown_keys_changes_too(load, archive, tmp_path):
    serrate.export_delta(tmp_path / "deltas/1", items=pd.DataFrame([NEW | {"item": 6}]), remove=[3], base=archive)
    found = load("features.item.fallback_id = 6").predict(shared=USER, inputs={"item": [3]}, top_k=1, rank_by="dot")
    assert found["items"].tolist() == [3]
    assert_close(found["dot"], eager([NEW | {"item": 6}])["dot"])


def test_small_changes_make_small_tables_and_compute_only_their_own_values(tmp_path):
    model = exports.Model(
        lambda m, user, item, x: (m.e(user) * (m.e(item) + x[:, None])).sum(1), e=torch.nn.Embedding(50_000, 8)
    )
    example = {"user": torch.arange(3), "item": torch.arange(3), "x": torch.ones(3)}
    archive = exports.save(tmp_path / "a.pt2", model, example)
    path = shop.write_shop(archive, tmp_path / "1", items=[{"item": key, "x": 0.0} for key in range(50_000)])
    following, entries = (
        Following(path, Settings(device="cpu", cache_dir=tmp_path / "cache")),
        tmp_path / "cache/models",
    )
    before = set(entries.iterdir())
    for number in range(20):
        changed = pd.DataFrame({"item": range(49_999 - number, 0, -500), "x": 1.0})
        serrate.export_delta(tmp_path / f"1/deltas/{number}", items=changed)
        assert not following.apply_deltas()
    assert len(following.revision.deltas.item_layers) <= 3
    assert (
        max((folder / "data.bin").stat().st_size for folder in set(entries.iterdir()) - before if folder.is_dir())
        < 200_000
    )


@pytest.mark.parametrize("given", [{"items": 3}, {"items": [[1]]}, {"remove": "sku"}, {"remove": [1.5]}, {"remove": 3}])
def test_what_is_no_table_or_list_of_keys_is_not_written(archive, tmp_path, given):
    with pytest.raises(serrate.ExportError, match=next(iter(given))):
        serrate.export_delta(tmp_path / "delta", **given, base=archive)


def test_a_model_with_no_items_file_takes_none(archive, tmp_path):
    (tmp_path / "model.pt2").hardlink_to(archive)
    serrate.export_delta(tmp_path / "deltas/1", remove=[1])
    with pytest.raises(serrate.LoadError, match="this version has no items file"):
        serrate.load(tmp_path / "model.pt2", device="cpu")
