import json

import pandas as pd
import pyarrow.parquet as pq
import pytest

from tests.cli.predict.toy import toy_model, try_to_score

WRITERS = {
    "in.csv": lambda frame, path: frame.to_csv(path, index=False),
    "in.parquet": lambda frame, path: frame.to_parquet(path),
    "in.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}
BAD = {"items[1]: id 100": {"items": [2, 100]}, "an index is out of range": {"x": 14}, "x: ": {"x": None}}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("cause", BAD)
def test_bad_rows_are_found_with_no_more_batches_than_a_clean_file_takes(tmp_path, name, cause):
    rows = [{"id": at, "x": 20 + at, "items": [2]} | (BAD[cause] if at % 10 == 3 else {}) for at in range(160)]
    WRITERS[name](pd.DataFrame(rows), tmp_path / name)
    model, engine = toy_model()
    said = try_to_score(model, tmp_path / name, tmp_path / "out.parquet", ["id"])
    assert said.startswith(f'16 of 160 rows failed, and have an "error". The first is row 4: {cause}')
    assert len(engine.batches) <= 10
    for at, row in enumerate(pq.read_table(tmp_path / "out.parquet").to_pylist()):
        scores = (None, None) if at % 10 == 3 else (3020 + at, [4])
        assert (int(row["id"]), row["score"], row["doubled"], bool(row["error"])) == (at, *scores, at % 10 == 3)


@pytest.mark.parametrize("shapes", [{}, {"rows_independent": False}])
def test_a_row_on_which_the_model_raises_harms_no_other(tmp_path, shapes):
    (tmp_path / "in.csv").write_text("x\n1\n13\noops\n2\n")
    assert try_to_score(toy_model(**shapes)[0], tmp_path / "in.csv", tmp_path / "out").startswith("2 of 4 rows")
    answers = list(map(json.loads, (tmp_path / "out").read_text().splitlines()))
    assert [answer.get("outputs", {}).get("score") for answer in answers] == [1, None, None, 2]
    assert "unlucky" in answers[1]["error"]


def test_a_logged_request_whose_rows_see_each_other_runs_and_fails_as_one(tmp_path):
    features = [{"x": 1, "items": [id]} for id in (1, 2, 3, 100, 4)]
    pd.DataFrame({"row": [0, 1, 0, 1, 0], "features": features}).to_parquet(tmp_path / "log.parquet")
    model, engine = toy_model(rows_independent=False)
    assert try_to_score(model, tmp_path / "log.parquet", tmp_path / "out.parquet").startswith("2 of 5 rows")
    assert pq.read_table(tmp_path / "out.parquet")["score"].to_pylist() == [2001, 3001, None, None, 5001]
    assert engine.batches == [2, 1]
