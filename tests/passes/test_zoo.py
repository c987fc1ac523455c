"""Models of public libraries, from `../shared/zoo`."""

import pytest

from serrate.config import Batching, Settings
from serrate.prepare.job import job_for
from serrate.prepare.writing import survey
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
