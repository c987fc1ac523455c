import re

import msgspec
import numpy as np
import pytest

from serrate.core.profile import Dense, RequestKind
from serrate.core.signature import Signature, SparseFeature
from serrate.serving.telemetry.metrics import add_up
from serrate.serving.traffic.recorder import Recorder
from serrate.serving.traffic.sampling import Pace
from tests.cli.replay.toy import SIGNATURE, Always, recorded, row, rows_of


def test_a_profile_has_the_ranges_lengths_and_kinds_and_no_other_id():
    shared = {"shared": {"history": [11_111, 55_555, 99_999]}, "instances": [{"item": 7, "price": [-2, 0.5]}] * 4}
    plain = {"instances": [row([], [9], [0, 3]), row([44_444], [])]}
    profile = recorded([shared, shared, plain, {"instances": []}])
    history, item = profile.sparse["history"], profile.sparse["item"]
    assert (profile.requests, profile.ids) == (4, 16)
    assert (history.smallest, history.largest, history.empty, history.lengths) == (11_111, 99_999, 1, {1: 1, 3: 2})
    assert (item.smallest, item.largest, item.empty, item.lengths) == (7, 9, 1, {1: 9})
    assert profile.dense == {"price": Dense(-2, 3)}
    assert profile.kinds == [RequestKind(("history",), {4: 2}), RequestKind((), {0: 1, 2: 1})]
    assert not re.search(
        rb"\b(55555|44444)\b[^.]", re.sub(rb'"(first|last|seconds)":[^,]*', b"", msgspec.json.encode(profile))
    )


def test_all_64_bits_of_an_id_survive():
    ends = [-(2**63), 2**63 - 1]
    seen = recorded([{"instances": [{"hash": ends}]}], Signature((SparseFeature("hash"),))).sparse["hash"]
    assert [seen.smallest, seen.largest] == ends


def test_a_huge_request_is_estimated_from_some_of_its_rows():
    seen = recorded([{"instances": [row([1]), row([]), row([]), row([])] * 5000}]).sparse["history"]
    assert seen.empty + seen.lengths[1] == pytest.approx(20_000)
    assert seen.empty == pytest.approx(15_000, rel=0.05)


def test_what_was_taken_is_not_taken_again():
    recorder = Recorder(SIGNATURE, Always())
    for history in ([1, 2], [50]):
        recorder.offer(rows_of({"instances": [row(history)]}))
        profile = recorder.take()
        assert (profile.requests, profile.ids, profile.sparse["history"].smallest) == (1, len(history), history[0])
    assert recorder.take() is None


def test_live_ranges_forget_old_traffic_and_merge_over_processes():
    def live(*timed):
        recorder = Recorder(SIGNATURE, Always())
        for now, history in timed:
            recorder.offer(rows_of({"instances": [row(history)]}))
            recorder.tick(now)
        return recorder.snapshot("m", "1")

    def history(snapshot):
        return {key[0].removeprefix("serrate_feature_"): n for key, (n,) in snapshot.items() if key[3] == "history"}

    both = add_up([live((0, [1, 900]), (31, [20]), (62, [30])), live((0, [25, 40]), (1, []))])
    assert history(both) == {"smallest": 20, "largest": 40, "lists_total": 5, "empty_lists_total": 1, "ids_total": 6}
    assert "largest" not in history(live((0, [1]), (31, []), (62, [])))


def simulate(serving, sampling, requests):
    """Requests take `serving` and samples `sampling` seconds, both in turn. Returns the sampled turns, and the time."""
    pace, now, at, samples, clock = Pace(0.0, seed=1), 0.0, 0, [], np.cumsum(np.resize(serving, requests))
    spent = 0.0
    while at < requests:
        cost = sampling[at % len(sampling)]
        samples.append((at % len(sampling), pace.stride))
        spent += cost
        now = clock[at] + spent
        at += pace.gap(now, cost)
    return samples, spent, clock[-1]


@pytest.mark.parametrize(("serving", "sampling"), [(1e-4, 1e-4), (1e-4, 3e-3), (0.01, 0.01)])
def test_sampling_takes_a_hundredth_of_the_time_whatever_it_costs(serving, sampling):
    _, spent, elapsed = simulate([serving], [sampling], int(100 / serving))
    assert 0.008 * elapsed < spent < 0.0101 * elapsed + 0.1


def test_light_traffic_is_sampled_in_full():
    assert simulate([0.1], [2e-4], 500)[0] == [(0, 1.0)] * 500


def test_a_slow_large_request_in_every_ten_counts_for_a_tenth():
    samples, _, _ = simulate([5e-3] + [1e-4] * 9, [1e-3] + [1e-4] * 9, 500_000)
    assert sum(weight for _, weight in samples) == pytest.approx(500_000, rel=0.03)
    assert sum(weight for turn, weight in samples if turn == 0) == pytest.approx(50_000, rel=0.06)
