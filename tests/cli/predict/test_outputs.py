import bz2
import csv
import gzip
import json
import lzma
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from serrate.cli.predict.command import predict_file
from serrate.core.settings import Settings
from serrate.errors import ConfigError
from tests.cli.predict.keyed import KEYED, as_csv, assert_scored
from tests.exports import assert_close
from tests.wire.arrow.ranker import eager, write_ranker


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.csv").write_text(as_csv(), "utf-8")
    return tmp_path / "in.csv"


@pytest.mark.parametrize(("suffix", "opener"), [("", open), (".gz", gzip.open), (".bz2", bz2.open), (".xz", lzma.open)])
def test_an_output_is_what_its_name_says_and_so_is_an_input(score, source, suffix, opener):
    for name, delimiter in {"out.csv": ",", "out.TSV": "\t"}.items():
        score(source, name + suffix)
        with opener(source.with_name(name + suffix), "rt") as file:
            assert_close([float(row["click"]) for row in csv.DictReader(file, delimiter=delimiter)], eager()["click"])
    with opener(lines := source.with_name(f"in.jsonl{suffix}"), "wt") as file:
        file.write("\n".join(map(json.dumps, KEYED)))
    score(lines, f"out.jsonl{suffix}")
    with opener(source.with_name(f"out.jsonl{suffix}"), "rt") as file:
        assert_close([json.loads(line)["outputs"]["click"] for line in file], eager()["click"])


@pytest.mark.parametrize("name", ["out.xlsx", "out.csv.zip", "out.csv.zst", "out.parquet.gz", "out.feather"])
def test_a_name_that_promises_another_format_is_refused(score, source, name):
    with pytest.raises(ConfigError, match="serrate has no"):
        score(source, name)


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_text_never_becomes_a_formula(score, tmp_path, name):
    formulas = ["=1+1", "@SUM(1,1)", "+1+1", "-2+3", " =A1", "\t1", "-a|b!c", "-a\n=1"]
    others = ["-1.5", "-1e+5", "a=b", "-Xy3_a-Q", "+447700900123", "@ann.lee", "-"]
    table = pa.Table.from_pylist([KEYED[0] | {"key": key} for key in formulas + others])
    kept = {"key": table["key"], "=coded": table["key"].dictionary_encode(), "bytes": table["key"].cast(pa.binary())}
    pq.write_table(pa.table({name: table[name] for name in table.column_names} | kept), tmp_path / "in.parquet")
    score(tmp_path / "in.parquet", name, kept)
    with (tmp_path / name).open(newline="") as file:
        header, *rows = csv.reader(file, delimiter="," if name == "out.csv" else "\t")
    assert header[:3] == ["key", "'=coded", "bytes"]
    assert [row[:3] for row in rows] == [[text] * 3 for text in ["'" + each for each in formulas] + others]


def test_a_kept_column_gives_way_to_the_outputs_own_and_loses_nothing(score, tmp_path):
    kept = {"outputs": 1, "click": 2, "error": 3, "kept_click": 4}
    pq.write_table(pa.Table.from_pylist([row | kept for row in KEYED]), tmp_path / "in.parquet")
    assert_scored(found := score(tmp_path / "in.parquet", keep=["key", *kept]))
    assert [found[name][0] for name in ("outputs", "kept_kept_click", "kept_error", "kept_click")] == [1, 2, 3, 4]
    score(tmp_path / "in.parquet", "out.jsonl", ["key", *kept])
    line = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert [line[name] for name in ("kept_outputs", "click", "kept_error", "kept_click")] == [1, 2, 3, 4]
    assert_close(line["outputs"]["click"], eager()["click"][0])


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv.gz", "out.parquet"])
def test_a_file_is_replaced_only_when_whole_and_keeps_its_links_and_its_mode(score, source, name):
    (old := source.with_name("old")).write_text("old")
    old.chmod(0o600)
    source.with_name(name).symlink_to(old)
    lines = "".join(json.dumps(row) + "\n" for row in KEYED * 9).encode()
    source.with_name("in.jsonl.gz").write_bytes(gzip.compress(lines)[:-4])
    with pytest.raises(ConfigError, match=r"can't read .* as \.gz"):
        score(source.with_name("in.jsonl.gz"), name, keep=())
    assert old.read_text() == "old"
    score(source, name)
    assert (old.read_bytes() != b"old", old.stat().st_mode & 0o777) == (True, 0o600)
    assert {path.name for path in source.parent.iterdir()} == {"in.csv", "in.jsonl.gz", "old", name}


def test_no_file_of_the_input_or_of_the_model_is_written_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    archive, settings = write_ranker(tmp_path), Settings(device="cpu", backend="eager")
    Path("ranker.toml").write_text(Path("ranker.toml").read_text() + '[items]\nkey = "user"\nfile = "items.csv"')
    Path("items.csv").write_text("user,price\n7,1\n")
    Path("day").mkdir()
    pq.write_table(pa.Table.from_pylist(KEYED), "day/0.parquet")
    Path("linked.parquet").hardlink_to("day/0.parquet")
    Path("rules").symlink_to("ranker.toml")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    causes = {"day/0.parquet": "input", "day/new.parquet": "input", "linked.parquet": "input"}
    for target, cause in (causes | {"items.csv": "items", "countries.txt": "vocabulary", "rules": "rules"}).items():
        with pytest.raises(ConfigError, match=f"the output is .*{cause}"):
            predict_file(archive, Path("day"), Path(target), ["key"], settings)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def write_keys(path, keys):
    path.write_text("".join(json.dumps(KEYED[0] | {"key": key}) + "\n" for key in keys))
    return path


@pytest.mark.parametrize(("first", "last"), [(1, "007"), (1, 1.5), (True, 7), ({"a": 1}, {"a": 1, "b": 2})])
def test_a_kept_column_that_changes_its_type_loses_nothing(score, tmp_path, first, last):
    source = write_keys(tmp_path / "in.jsonl", [first] * 4 + [last])
    with pytest.raises(ConfigError, match="'key' changes its type"):
        score(source)
    score(source, "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        *_, cell = [row["key"] for row in csv.DictReader(file)]
    assert (cell if isinstance(last, str) else json.loads(cell)) == last


@pytest.mark.parametrize(("first", "last"), [(2**64 - 1, 1), (1.5, 2), ([1], []), (1, None)])
def test_parquet_keeps_values_that_fit_the_first_ones_type(score, tmp_path, first, last):
    assert score(write_keys(tmp_path / "in.jsonl", keys := [first] * 4 + [last]))["key"] == keys


def test_a_kept_name_that_no_line_has_is_an_error(score, tmp_path):
    with pytest.raises(ConfigError, match="has 'kee' to keep"):
        score(write_keys(tmp_path / "in.jsonl", "ab"), keep=["key", "kee"])
