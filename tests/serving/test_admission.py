import math
from dataclasses import dataclass, field

import pytest

from serrate.core.settings import Settings
from serrate.errors import Overloaded, TooLarge
from serrate.server.http.backoff import MEAN_PAUSE_SECONDS, REFUSAL_SECONDS, REFUSALS_SHARE, Backoff
from serrate.serving.admission import UNCOUNTED_BYTES, UPLOAD_SECONDS, Admission, Load

MB = 1_000_000


@dataclass
class Model:
    name: str = "m"
    wait: float = 0.0
    users: int = 0
    load: Load = field(default_factory=Load)


def admission(**settings):
    return Admission(Settings(**{"max_body_bytes": 2 * MB, "max_bodies_bytes": 20 * MB} | settings))


def fill(gate, model, size=MB, timeout=math.inf, now=0.0):
    """The claims of all that are admitted."""
    claims = []
    with pytest.raises(Overloaded):  # noqa: PT012
        while len(claims) < 1000:
            claims.append(gate.admit(model, size, timeout, now))
    return claims


def test_uploads_are_refused_at_their_heads_and_those_admitted_all_finish():
    gate, model = admission(), Model()
    claims = fill(gate, model)
    assert len(claims) == 10
    for received in (MB // 2, MB):
        assert [gate.grow(model, claim, received, 0.1) for claim in claims] == claims
    gate.release(claims[0])
    assert len(fill(gate, model)) == 1


def test_a_large_request_waits_for_all_of_the_large_ones_in_the_queue_and_a_small_one_passes():
    gate, model = admission(), Model(wait=0.01)
    for _ in range(3):
        gate.note_decoded(queued := gate.admit(model, MB, 0.1, 0.0), 0.01)
    with pytest.raises(Overloaded, match="about 40 ms"):
        gate.admit(model, MB, 0.05, 0.0)
    assert gate.admit(model, 100, 0.05, 0.0) is None
    gate.release(queued)
    assert gate.admit(model, MB, 0.05, 0.0)


def test_a_body_that_is_announced_and_not_sent_holds_no_room_for_long():
    gate, model = admission(), Model()
    prompt, *idle = fill(gate, model)
    gate.grow(model, prompt, MB // 2, 0.5)
    assert len(fill(gate, model, now=UPLOAD_SECONDS / 4)) == len(idle)
    with pytest.raises(Overloaded):
        gate.grow(model, idle[0], MB, 0.6)


def test_a_flood_on_one_model_leaves_room_for_another():
    gate = admission()
    gate.models = 2
    fill(gate, Model("flooded"))
    assert len(fill(gate, Model("other"))) == 5


def test_bodies_that_are_not_decoded_yet_count_towards_the_wait_at_their_measured_cost():
    gate, model = admission(max_bodies_bytes=2**40, target_ms=1000), Model()
    for _ in range(200):
        gate.note_decoded(claim := gate.admit(model, MB, math.inf, 0.0), seconds=0.09)
        gate.release(claim)
    for timeout, count in ((math.inf, 12), (0.5, 4), (0.001, 1)):
        claims = fill(gate, model, timeout=timeout)
        assert len(claims) == count
        for claim in claims:
            gate.release(claim)
    assert model.load.undecoded == 0


def test_a_small_body_is_judged_by_the_queue_alone():
    gate = admission(target_ms=100)
    assert gate.admit(Model(wait=0.05), UNCOUNTED_BYTES, math.inf, 0.0) is None
    for model, timeout in ((Model(wait=0.11), math.inf), (Model(wait=0.05), 0.05), (Model(users=10**6), math.inf)):
        with pytest.raises(Overloaded):
            gate.admit(model, 100, timeout, 0.0)


def test_a_body_over_the_limit_is_too_large_even_under_overload():
    with pytest.raises(TooLarge):
        admission().admit(Model(wait=99), 2 * MB + 1, math.inf, 0.0)
    with pytest.raises(TooLarge):
        admission().grow(Model(), None, 2 * MB + 1, 0.0)


@pytest.mark.parametrize(
    ("wait", "users", "timeout"), [(0, 0, math.inf), (0.7, 0, math.inf), (0, 0, 0.4), (0.1, 37, 9)]
)
def test_a_group_has_room_for_as_many_as_would_be_admitted_one_by_one(wait, users, timeout):
    gate, model, seconds = admission(max_queue=20), Model(wait=wait, users=users), [0.011, 0.23, 0.0, 0.04] * 8
    room, admitted = gate.room(model, seconds, timeout), 0
    with pytest.raises(Overloaded):  # noqa: PT012
        for own in seconds:
            model.users += 1
            gate.admit(model, 0, timeout, 0.0)
            model.wait, admitted = model.wait + own, admitted + 1
    assert room == admitted


def test_only_a_flood_of_refusals_pauses_their_connections():
    backoff, gap = Backoff(), REFUSAL_SECONDS / REFUSALS_SHARE
    assert not any(backoff.pause_after(100, 10 + 1.1 * gap * at) for at in range(10_000))
    pauses = [backoff.pause_after(100, 100.0) for _ in range(10_000)]
    assert not any(pauses[:500])
    shortest, *_, longest = last = sorted(pause / MEAN_PAUSE_SECONDS for pause in pauses[-1000:])
    assert (shortest, sum(last) / 1000, longest) == pytest.approx((0, 1, 2), abs=0.05)
    assert backoff.pause_after(100, 103.0) == 0


def test_bodies_with_no_model_yet_share_the_first_half_and_leave_each_model_its_part():
    gate, model = admission(), Model()
    gate.models = 2
    claims = [gate.reserve(MB, 0, 0.0) for _ in range(10)]
    with pytest.raises(Overloaded):
        gate.reserve(MB, 0, 0.0)
    with pytest.raises(TooLarge):
        gate.reserve(3 * MB, 0, 0.0)
    own = fill(gate, model)
    assert len(own) == 5
    for claim in [*own, claims[0]]:
        gate.release(claim)
    assert gate.reserve(MB, 0, 0.0).size == MB
