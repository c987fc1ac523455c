import numpy as np
import pytest

from serrate.core.rows import Column
from serrate.serving.shadow import PAUSE_SECONDS, Allowance, Slack, differences
from serrate.serving.telemetry.distributions import Distributions


def test_a_shadow_pauses_at_the_first_sign_of_a_queue_or_of_a_busy_loop():
    slack = Slack(target_seconds=1.0)
    assert slack.allows(now=0.0, worked=0.0, wait=0.0)
    assert not slack.allows(1.0, 0.1, wait=0.02)
    assert not slack.allows(1.0 + PAUSE_SECONDS / 2, 0.1, 0.0)
    assert slack.allows(2.0, 0.2, 0.0)
    assert not slack.allows(3.0, 1.1, 0.0)


@pytest.mark.parametrize("seconds", [0.001, 0.05, 2.0])
def test_audits_take_their_share_of_a_core_whatever_each_costs(seconds):
    allowance, spent, now = Allowance(), 0.0, 0.0
    while now < 20_000 * seconds:
        if allowance.is_due(now):
            allowance.begin()
            allowance.end(now := now + seconds, seconds, cores=0.01)
            spent += seconds
        now += seconds
    assert 0.0095 < spent / now <= 0.01


def test_one_audit_runs_at_a_time_and_a_quiet_hour_earns_no_more():
    allowance = Allowance()
    allowance.begin()
    assert not allowance.is_due(3600.0)
    allowance.end(3600.0, 0.01, cores=0.01)
    assert (allowance.is_due(3600.9), allowance.is_due(3601.1)) == (False, True)


def test_only_outputs_of_the_same_shape_are_compared():
    answer = {name: Column(np.array(values)) for name, values in dict(p=[0.5, 1], id=[3, 4], wide=[1.0]).items()}  # noqa: C408
    shadow = {"p": Column(np.array([0.75, 1])), "id": Column(np.array([9, 4])), "wide": Column(np.ones((1, 2)))}
    found = {name: column.values.tolist() for name, column in differences(answer, shadow).items()}
    assert found == {"p": [0.25, 0], "id": [1, 0]}


def test_scores_go_to_their_buckets_and_those_that_are_not_finite_are_counted_apart():
    scores = Distributions((0.0, 0.5))
    scores.observe({"p": Column(np.array([-1, 0.5, np.nan, 2, np.inf], np.float32)), "id": Column(np.arange(3))})
    assert list(scores.totals()) == [("p", [1, 1, 1, 1.5], 2)]
