"""Models of public libraries, from `../shared/zoo`, and the traps that recreate public bug reports."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import serrate
from serrate.compiler.writing import survey
from serrate.core.settings import Batching, Settings
from serrate.engine.job import job_for
from tests.exports import assert_close
from tests.shared import shared
from tests.test_conformance import check


def report_on(name):
    return survey(job_for(shared("zoo", name, "model.pt2"), Settings(device="cpu"), Batching.AUTO))


@pytest.mark.slow
def test_every_model_scores_as_eager_and_is_batched_where_it_must_be():
    check("zoo.py")


def test_hstu_runs_alone_for_its_read_of_the_last_item_by_a_place_in_the_batch():
    assert report_on("genrec-HSTU").mixing.operator == "aten.index"


def test_position_ids_get_one_reason_however_they_are_spread_over_the_rows():
    by_expand_as, by_repeat = (
        [table.reason for table in report_on(name).tables if not table.fused]
        for name in ("recbole-SASRec", "genrec-HSTU")
    )
    assert len(by_repeat) == 1
    assert by_expand_as == by_repeat


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lists", "length"),
    [
        ("rechub-SASRec", ["seq"], None),
        ("recbole-SASRec", ["item_id_list"], "item_length"),
        ("rechub-GRU4Rec", ["hist"], None),
        ("rechub-DIN", ["hist", "hist_cat"], None),
        ("genrec-HSTU", ["past_ids", "timestamps"], "past_lengths"),
    ],
)
def test_a_padded_model_scores_ragged_lists_with_no_length_as_eager(tmp_path, name, lists, length):
    spec = json.loads(shared("zoo", name, "cases.json").read_text())
    rules = [f'{each}.pad = "right"' for each in lists] + [f'{length}.length_of = "{lists[0]}"'] * bool(length)
    (tmp_path / "m.toml").write_text("\n".join(["[features]", *rules]))
    with serrate.load(shutil.copy(shared("zoo", name, "model.pt2"), tmp_path / "m.pt2")) as model:
        for case in spec["cases"]:
            ragged = [
                {key: np.trim_zeros(cell, "b") if key in lists else cell for key, cell in row.items() if key != length}
                for row in case["instances"]
            ]
            for rows in (ragged, case["instances"]):
                found = model.predict(instances=rows)
                for output, expected in case["outputs"].items():
                    assert_close(found[output], expected, spec["tolerance"])


@pytest.mark.slow
def test_every_trap_scores_as_eager_or_is_refused_where_it_may_be(tmp_path):
    subprocess.run([sys.executable, "-B", shared("traps", "make.py"), tmp_path], check=True, capture_output=True)
    check("zoo.py", "--exports", tmp_path)
