import math

import numpy as np
import pytest

from serrate.core.chunks import RECOVER_SECONDS, Budget
from serrate.core.rows import with_lengths
from serrate.core.settings import Settings
from serrate.core.signature import DenseFeature, IdCount, Signature, Width
from serrate.errors import InvalidRequest, Overloaded, TooLarge
from serrate.serving.batching.cost import CostModel, Costs
from serrate.serving.batching.policy import PIECES_AHEAD, Queue
from tests.serving.batching.toy import random_rows, toy_rows, toy_signature


class Line:
    """A queue of named callers."""

    def __init__(self, rows=8, ids=100, capacity=10, **shapes):
        self.signature = toy_signature(**shapes)
        self.budget = Budget(self.signature, Settings(batch_rows=rows, batch_ids=ids, max_ids=10_000))
        self.queue = Queue(self.budget, capacity)

    def add(self, name, count, deadline=math.inf, **lengths):
        self.queue.add(name, self.budget.cut(toy_rows(self.signature, count, **lengths)), deadline)

    def batches(self, now=0, costs=None):
        """Each batch until the queue is empty, as 'a2 b1' for two rows of a and one of b."""
        batches = []
        while self.queue:
            turn = self.queue.next_batch(now, costs=costs)
            batches.append(" ".join(f"{c}{p.rows}" for c, p in zip(turn.callers, turn.chunks, strict=True)))
        return batches


def test_a_lone_request_runs_at_once():
    line = Line()
    line.add("a", 1)
    assert line.batches() == ["a1"]


def test_a_batch_ends_at_the_row_budget_and_nobody_jumps_the_queue():
    line = Line()
    for name, count in zip("abcd", (3, 3, 3, 1), strict=True):
        line.add(name, count)
    assert line.batches() == ["a3 b3", "c3 d1"]


def test_a_batch_ends_at_the_id_budget():
    line = Line()
    for name in "abc":
        line.add(name, 1, history=50)
    assert line.batches() == ["a1 b1", "c1"]


def test_a_row_above_the_id_budget_runs_alone():
    line = Line()
    line.add("a", 1, history=1)
    line.add("b", 2, history=500)
    line.add("c", 1, history=1)
    assert line.batches() == ["a1", "b1", "c1", "b1"]


def test_others_pass_between_the_pieces_of_a_huge_request():
    line = Line()
    line.add("a", 20)
    line.add("b", 1)
    assert line.batches() == ["a8", "b1", "a8", "a4"]


def test_split_requests_of_one_size_end_one_after_another_and_a_smaller_one_passes():
    line = Line()
    for name, count in zip("abc", (32, 32, 16), strict=True):
        line.add(name, count)
    assert line.batches() == ["a8", "c8", "a8", "c8", "a8", "b8", "a8", "b8", "b8", "b8"]


def test_a_split_request_that_would_end_late_does_not_start_while_another_waits():
    line, cost = Line(), CostModel(per_row=1)
    line.add("late", 24, deadline=20)
    line.add("in time", 24, deadline=100)
    assert line.queue.next_batch(0, cost).expired == ["late"]
    line.queue.withdraw("in time")
    line.add("alone", 24, deadline=20)
    assert line.queue.next_batch(0, cost).callers == ["alone"]


def sharing(signature, count, feature):
    """Rows that are empty but for one list of 500 ids, which they share."""
    rows = toy_rows(signature, count, *np.eye(2, dtype=int)[feature] * 500)
    rows.lengths[rows.index[1:, feature]] = 0
    rows.index[:, feature] = rows.index[0, feature]
    return rows


@pytest.mark.parametrize(("feature", "chunks"), [(0, [8, 8]), (1, [1] * 16)])
def test_a_long_shared_list_splits_a_request_only_if_each_row_looks_it_up(feature, chunks):
    line = Line()
    assert [chunk.rows for chunk in line.budget.cut(sharing(line.signature, 16, feature))] == chunks


def test_a_shared_list_counts_against_the_id_limit_once_for_each_piece():
    line = Line(max_rows=2)
    assert len(line.budget.cut(sharing(line.signature, 40, 0))) == 20
    with pytest.raises(TooLarge, match="10500 lookups"):
        line.budget.cut(sharing(line.signature, 41, 0))


def test_a_piece_knows_its_size_before_it_is_taken():
    line, rng = Line(rows=3, ids=8), np.random.default_rng(0)
    requests = [random_rows(line.signature, rng) for _ in range(100)]
    chunks = [chunk for rows in requests if len(rows) for chunk in line.budget.cut(rows)]
    assert [(p.rows, p.ids) for p in chunks] == [(len(p.take()), p.take().lookups(line.signature)) for p in chunks]


def test_the_exports_own_maximums_bound_a_batch():
    line = Line(max_rows=4, id_counts=(IdCount("kjt", (1,), max=10),))
    line.add("a", 6)
    line.add("b", 3, items=4)
    assert line.batches() == ["a4", "b2 a2", "b1"]


def test_a_row_that_no_batch_can_hold_is_refused():
    line = Line(id_counts=(IdCount("kjt", (1,), max=10),))
    with pytest.raises(InvalidRequest, match=r"row 0 has 11 ids in 'kjt'.* at most 10"):
        line.add("a", 1, items=11)


def test_rows_that_see_each_other_are_neither_joined_nor_split():
    line = Line(rows_independent=False, max_rows=30)
    for name, count in zip("abc", (1, 20, 1), strict=True):
        line.add(name, count)
    assert line.batches() == ["a1", "b20", "c1"]
    with pytest.raises(InvalidRequest, match="1 to 30 rows"):
        line.add("d", 31)


def test_callers_whose_time_is_up_are_dropped():
    line = Line()
    line.add("a", 1, deadline=5)
    line.add("b", 20, deadline=7)
    turn = line.queue.next_batch(now=6)
    assert (turn.expired, turn.callers) == (["a"], ["b"])
    turn = line.queue.next_batch(now=7)
    assert (turn.expired, turn.callers, len(line.queue)) == (["b"], [], 0)


def test_a_full_queue_refuses_until_somebody_leaves():
    line = Line(capacity=2)
    line.add("a", 1)
    line.add("b", 1)
    with pytest.raises(Overloaded):
        line.add("c", 1)
    line.queue.withdraw("a")
    line.add("d", 1)
    assert line.batches() == ["b1 d1"]


def test_a_retried_piece_runs_first_and_by_itself():
    line = Line()
    line.add("a", 1)
    turn = line.queue.next_batch(0)
    line.add("b", 1)
    line.add("c", 1)
    line.queue.retry_alone("a", turn.chunks[:1], math.inf)
    assert line.batches() == ["a1", "b1 c1"]


def test_the_work_ahead_follows_the_queue_and_counts_only_the_first_pieces_of_a_huge_request():
    line = Line()
    line.add("a", 2, history=3)
    line.add("b", 800)
    line.add("c", 1, deadline=5, history=4)
    assert (line.queue.rows, line.queue.ids) == (2 + PIECES_AHEAD * 8 + 1, 10)
    turn = line.queue.next_batch(0)
    assert (line.queue.rows, line.queue.ids) == (PIECES_AHEAD * 8 + 1, 4)
    line.queue.retry_alone("a", turn.chunks, math.inf)
    line.queue.withdraw("b")
    assert (line.queue.rows, line.queue.ids) == (3, 10)
    line.batches(now=6)
    assert (line.queue.rows, line.queue.ids) == (0, 0)


def test_a_budget_that_lacked_memory_only_shrinks_until_it_recovers():
    budget = Line(rows=64).budget
    budget.halve(16, 0, now=0)
    budget.halve(64, 0, now=10)
    budget.recover(now=10 + RECOVER_SECONDS)
    assert budget.rows == 8
    budget.recover(now=11 + RECOVER_SECONDS)
    assert budget.rows == 64


def test_a_batch_is_expected_to_cost_what_others_of_its_size_did():
    costs = Costs()
    costs.record(4, 100, 0.001)
    assert costs.predict(5, 200) == 0.001
    assert costs.predict(400, 100) == costs.predict(4, 100_000) == math.inf
    for _ in range(30):
        costs.record(4, 100, 0.1)
    assert costs.predict(4, 100) == pytest.approx(0.1, rel=0.01)


def test_only_requests_of_one_width_share_a_batch_and_a_wide_one_is_split_by_its_size():
    signature = Signature((), (DenseFeature("h", (4,), "int64", width=Width("w", 1)),))
    line = Line()
    line.budget = Budget(signature, Settings(batch_rows=8, batch_ids=100))
    for name, count, width in (("a", 1, 3), ("b", 2, 5), ("c", 3, 3), ("d", 3, 50), ("e", 1, 5)):
        rows = with_lengths(signature.at_widths(lambda _, width=width: width), np.zeros((count, 0), np.int64))
        line.queue.add(name, line.budget.cut(rows), math.inf)
    assert line.batches() == ["a1 c3", "b2 e1", "d2", "d1"]


@pytest.mark.parametrize(
    ("seconds", "batches"),
    [
        ({4: 4.0, 8: 8.0}, ["a2 b2", "c1 d4"]),  # the last spills, since no other batch would follow it
        ({4: 7.0, 8: 8.0}, ["a2 b2 c1", "d4"]),  # padding is nearly free
    ],
)
def test_a_batch_spills_over_a_bucket_only_if_that_is_cheaper_or_nothing_else_waits(seconds, batches):
    line, costs = Line(), Costs((4, 8))
    for bucket, cost in seconds.items():
        costs.record(bucket, 0, cost)
    for name, count in zip("abcd", (2, 2, 1, 4), strict=True):
        line.add(name, count)
    assert line.batches(costs=costs) == batches
    assert (line.queue.rows, line.queue.requests) == (0, 0)
