"""The retry policy, on a fake clock."""

import math

import pytest

from serrate_client import DeadlineExceeded
from serrate_client.retries import Budget


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


def test_the_backoff_doubles_up_to_a_cap_until_the_retries_are_spent():
    budget = Budget(math.inf, 7, Clock(), jitter=lambda: 1)
    assert [budget.take_pause(None) for _ in range(8)] == [0.1, 0.2, 0.4, 0.8, 1.6, 2, 2, None]


@pytest.mark.parametrize(("jitter", "pause"), [(0, 4), (0.5, 5), (1, 6)])
def test_jitter_only_adds_to_retry_after(jitter, pause):
    assert Budget(60, 1, Clock(), lambda: jitter).take_pause(4) == pause


def test_callers_told_the_same_wait_come_back_at_different_times():
    assert len({Budget(60, 1).take_pause(1) for _ in range(20)}) == 20


def test_a_pause_leaves_time_for_the_attempt():
    assert Budget(4.5, 1, Clock(), lambda: 1).take_pause(4) == 4.25


def test_a_wait_that_would_reach_the_deadline_is_not_begun():
    budget = Budget(5, 3, clock := Clock(), lambda: 0)
    assert budget.take_pause(2) == 2
    clock.now += 3
    assert budget.take_pause(2) is None


def test_the_time_left_runs_down_and_then_raises():
    budget = Budget(2, 3, clock := Clock())
    clock.now += 1.5
    assert budget.seconds_left() == 0.5
    clock.now += 0.5
    assert budget.take_pause(None) is None
    with pytest.raises(DeadlineExceeded, match="timeout of 2 s"):
        budget.seconds_left()
