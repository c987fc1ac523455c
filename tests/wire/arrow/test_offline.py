import csv
import gzip
import io
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import serrate
from serrate.cli.predict_table import score_file
from serrate.core.rules import FeatureRules
from serrate.core.settings import Settings
from serrate.core.signature import SparseFeature
from serrate.errors import ConfigError, SerrateError
from serrate.serving.local import LocalModel, open_local
from serrate.wire.arrow.csv_text import from_text
from tests.exports import assert_close
from tests.wire.arrow.ranker import ROWS, eager

KEYED = [{"key": f"00{at}"} | row for at, row in enumerate(ROWS)]


@pytest.fixture(scope="module")
def score(ranker, tmp_path_factory):
    settings = Settings(device="cpu", batch_rows=1, backend="eager")  # so that a file has several parts
    model = LocalModel(*open_local(ranker, settings))

    def score(source, target="out.parquet", keep=("key",)):
        score_file(model, source, source.with_name(target), list(keep), settings)
        return pq.read_table(source.with_name(target)).to_pydict() if target.endswith("parquet") else None

    return score


def as_csv(rows=KEYED, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def assert_scored(found, times=1):
    assert found["key"] == [row["key"] for row in KEYED] * times
    for name, expected in eager(ROWS * times).items():
        assert_close(found[name], expected)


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


@pytest.mark.parametrize(
    "data",
    [
        as_csv().encode(),
        as_csv(delimiter=";").encode("utf-8-sig"),
        as_csv(delimiter="\t", lineterminator="\r").encode(),
        as_csv(quoting=csv.QUOTE_ALL).encode() + b"\r\n\r\n",
        as_csv().replace("côte", " côte ").encode() + b"  \r\n",
        b"sep=;\r\n" + as_csv(delimiter=";").encode(),
        as_csv([{"": at} | row for at, row in enumerate(KEYED)]).encode(),
        as_csv().replace("user,", " user ,").replace(",7,", ", 7.0 ,").replace(',,"[0.5', ',#N/A,"[0.5').encode(),
    ],
)
def test_csv_as_spreadsheets_save_it_gives_the_same_scores(score, tmp_path, data):
    (tmp_path / "in.csv").write_bytes(data)
    (tmp_path / "in.csv.gz").write_bytes(gzip.compress(data))
    assert_scored(score(tmp_path / "in.csv"))
    assert_scored(score(tmp_path / "in.csv.gz"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (as_csv().encode("utf-16"), "save it as CSV UTF-8"),
        (as_csv().encode("cp1252"), "save it as CSV UTF-8"),
        (as_csv(delimiter=";").replace("1.5", "1,5").encode(), "row 1: price: expected a number, found '1,5'"),
        (as_csv().replace(str(2**53 + 1), "9.0072E+15").encode(), r"row 1: user: .* found '9.0072E\+15'"),
        (as_csv().replace("tags", "tagz").encode(), "column 'tagz'.*'tags'"),
        (as_csv().replace("price", "tags").encode(), "two columns named 'tags'"),
        (as_csv().encode() + b"1,2\n", "Expected 6 columns, got 2"),
        (b"", "no header"),
    ],
)
def test_csv_that_is_ambiguous_gets_a_message_that_names_the_cause(score, tmp_path, data, cause):
    (tmp_path / "in.csv").write_bytes(data)
    with pytest.raises(SerrateError, match=cause):
        score(tmp_path / "in.csv")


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


def test_a_predictor_takes_a_data_frame_or_a_table(ranker):
    with serrate.load(ranker, device="cpu") as predictor:
        for table in (pd.DataFrame(ROWS, index=[9, 3, 1, 0]), pa.Table.from_pylist(ROWS)):
            assert_close(predictor.predict(inputs=table)["click"], eager()["click"])
        with pytest.raises(serrate.RequestError, match="no feature 'key'"):
            predictor.predict(inputs=pd.DataFrame(KEYED))


def test_a_file_from_pandas_loses_its_index_and_keeps_its_times(score, tmp_path):
    frame = pd.DataFrame(KEYED, index=[9, 3, 1, 0]).assign(at=pd.Timestamp("2026-01-02T03:04:05.000000006"))
    frame.to_parquet(source := tmp_path / "in.parquet")
    assert_scored(score(source, keep=["key", "at"]))
    score(source, "out.jsonl", ["key", "at"])
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])["at"].startswith("2026-01-02")


def test_space_around_a_string_that_is_hashed_is_no_guess():
    with pytest.raises(serrate.RequestError, match="' b' has space around it"):
        from_text(pa.chunked_array([["a", " b"]]), SparseFeature("f"), FeatureRules(hash="xxh64"))
