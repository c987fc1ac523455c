import json
import struct
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serrate.core.rules import UnknownFeatures
from serrate.errors import ConfigError, SerrateError
from tests.cli.predict.keyed import KEYED, assert_scored
from tests.cli.predict.toy import SETTINGS, toy_model, try_to_score
from tests.exports import assert_close
from tests.wire.arrow.ranker import eager


def test_parquet_and_json_lines_give_the_eager_scores_in_any_output_format(score, tmp_path):
    table = pa.Table.from_pylist(KEYED * 3)
    pq.write_table(table.set_column(2, "country", table["country"].dictionary_encode()), tmp_path / "in.parquet", 5)
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, KEYED * 3)))
    for source in (tmp_path / "in.parquet", tmp_path / "in.jsonl"):
        assert_scored(score(source), 3)
        score(source, "out.jsonl"), score(source, "out.csv")
        lines = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
        assert_scored(pa.Table.from_pylist([line | line["outputs"] for line in lines]).to_pydict(), 3)
        frame = pd.read_csv(tmp_path / "out.csv", dtype={"key": str}, converters={"vector": json.loads})
        assert_scored(frame.to_dict("list"), 3)


def test_a_bad_row_harms_no_other(score, tmp_path):
    pq.write_table(pa.Table.from_pylist([KEYED[0] | {"tags": [1, 99]}, *KEYED]), tmp_path / "in.parquet")
    with pytest.raises(SerrateError, match="1 of 5 rows failed"):
        score(tmp_path / "in.parquet")
    found = pq.read_table(tmp_path / "out.parquet")
    assert "id 99 is outside feature 'tags'" in found["error"][0].as_py()
    assert (found["click"].null_count, found["error"].null_count) == (1, 4)
    assert_scored(found[1:].to_pydict())


def test_a_damaged_file_leaves_the_last_output_and_an_empty_one_gives_an_empty_one(score, tmp_path):
    pq.write_table(pa.Table.from_pylist(KEYED)[:0], source := tmp_path / "in.parquet")
    assert score(source) == {"key": [], "click": [], "vector": [], "error": []}
    source.write_bytes(source.read_bytes()[:-9])
    with pytest.raises(ConfigError, match="as Parquet"):
        score(source)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.parquet", "out.parquet"]


def test_a_file_from_pandas_loses_its_index_and_keeps_its_times(score, tmp_path):
    frame = pd.DataFrame(KEYED, index=[9, 3, 1, 0]).assign(at=pd.Timestamp("2026-01-02T03:04:05.000000006"))
    frame.to_parquet(source := tmp_path / "in.parquet")
    assert_scored(score(source, keep=["key", "at"]))
    score(source, "out.jsonl", ["key", "at"])
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])["at"].startswith("2026-01-02")


def assert_scored_in_any_order(found):
    assert_scored(pa.table(found).sort_by("key").to_pydict())


@pytest.mark.parametrize("partitions", [["country"], ["user", "price"], ["day", "key"]])
def test_a_folders_partitions_are_columns(score, tmp_path, partitions):
    table = pa.Table.from_pylist([row | ({"day": 7} if "day" in partitions else {}) for row in KEYED])
    pq.write_to_dataset(table, tmp_path / "in", partition_cols=partitions)
    assert_scored_in_any_order(score(tmp_path / "in"))


def test_a_partition_can_be_kept_or_read_by_itself_and_a_misspelt_one_is_refused(score, tmp_path):
    pq.write_to_dataset(pa.Table.from_pylist(KEYED), tmp_path / "in", partition_cols=["user", "country"])
    found = pa.table(score(tmp_path / "in", keep=["key", "user", "country"])).sort_by("key")
    assert found.select(["user", "country"]).to_pylist() == [{n: row[n] for n in ("user", "country")} for row in KEYED]
    assert_close(score(tmp_path / "in/user=7/country=007")["click"], eager()["click"][1:2])
    (tmp_path / "in/user=0/country=__HIVE_DEFAULT_PARTITION__").rename(tmp_path / "in/user=0/contry=NA")
    with pytest.raises(ConfigError, match=r"column 'contry'.*'country'"):
        score(tmp_path / "in")


def test_a_folder_is_read_as_spark_and_hive_leave_it(score, tmp_path):
    table, folder = pa.Table.from_pylist(KEYED), tmp_path / "in.parquet"
    (folder / "_temporary/0").mkdir(parents=True)
    for name, rows in {
        "000000_0": table[:1],
        "part-1.snappy.parquet": table[1:],
        "_temporary/0/p.parquet": table,
    }.items():
        pq.write_table(rows, folder / name)
    for name in ("_SUCCESS", ".part-1.snappy.parquet.crc", "old_$folder$"):
        (folder / name).touch()
    assert_scored(score(folder))
    (folder / "part-2.csv").write_text("user\n7\n")
    with pytest.raises(ConfigError, match=r"part-2\.csv as Parquet"):
        score(folder)
    (folder / "_delta_log").mkdir()
    with pytest.raises(ConfigError, match="Delta Lake"):
        score(folder)


def test_a_file_whose_first_rows_all_fail_stops_and_leaves_nothing(score, tmp_path):
    pq.write_table(pa.Table.from_pylist([KEYED[0] | {"tags": [99]}] * 1000 + KEYED), tmp_path / "in.parquet")
    with pytest.raises(SerrateError, match="the first 1000 rows all failed"):
        score(tmp_path / "in.parquet")
    assert [path.name for path in tmp_path.iterdir()] == ["in.parquet"]


def test_a_folder_whose_only_feature_is_a_partition_keeps_its_rows(tmp_path):
    pq.write_to_dataset(pa.table({"x": [1, 1, 2], "note": list("abc")}), tmp_path / "in", partition_cols=["x"])
    model, _ = toy_model()
    model.decoder = replace(model.info, unknown_features=UnknownFeatures.IGNORE).decoder(SETTINGS)
    assert not try_to_score(model, tmp_path / "in", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["score"].to_pylist() == [1, 1, 2]


def test_a_page_that_fails_its_checksum_is_not_scored(score, tmp_path):
    pq.write_table(
        pa.Table.from_pylist(KEYED), source := tmp_path / "in.parquet", compression="none", write_page_checksum=True
    )
    source.write_bytes(source.read_bytes().replace(struct.pack("d", 1.5), struct.pack("d", 1.75)))
    with pytest.raises(ConfigError, match="is damaged"):
        score(source)


def test_a_feature_that_pandas_wrote_as_a_range_is_not_taken_for_missing(score, tmp_path):
    frame = pd.DataFrame(KEYED, index=pd.RangeIndex(4, name="tags")).drop(columns="tags")
    frame.to_parquet(tmp_path / "in.parquet")
    with pytest.raises(ConfigError, match="'tags' only as a pandas index"):
        score(tmp_path / "in.parquet")


def test_a_kept_partition_may_be_empty(score, tmp_path):
    table = pa.Table.from_pylist(KEYED).append_column("day", [days := ["", "", "3", "3"]])
    pq.write_to_dataset(table, tmp_path / "in", partition_cols=["day"])
    assert score(tmp_path / "in", keep=["key", "day"])["day"] == days


def test_decimals_are_ids_and_numbers_as_warehouses_write_them(score, tmp_path):
    table, whole, cents = pa.Table.from_pylist(KEYED), pa.decimal128(38, 0), pa.decimal128(9, 2)
    kinds = {"user": whole, "tags": pa.list_(whole), "price": cents, "size": pa.list_(cents)}
    columns = {name: table[name].cast(kinds.get(name, table[name].type)) for name in table.column_names}
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    assert_scored(score(tmp_path / "in.parquet"))
