from pathlib import Path

import pytest

from serrate.errors import ConfigError
from serrate.repository.policy import Policy, Status, decide, parse_policy

WEIGHTS = Policy(weights={"2": 3, "3": 1})


def decided(policy, present, ready="", pending="", serving="", recorded="", overdue=False):
    """Each character is a version. Those that are neither ready nor pending have failed."""

    def status(version):
        return Status.READY if version in ready else Status.PENDING if version in pending else Status.FAILED

    shares, wanted = decide(policy, present, status, dict.fromkeys(serving, 1), dict.fromkeys(recorded, 1), overdue)
    return shares, "".join(wanted)


def test_versions_are_tried_newest_first_by_number():
    assert decide(Policy(), ["9", "10", "v11", "9.2"], lambda _: Status.FAILED, {}, {}).wanted == [
        "v11",
        "10",
        "9.2",
        "9",
    ]


def test_a_pin_or_weights_leave_nothing_to_fall_back_on():
    assert decided(Policy(pin=2), "13", ready="13") == ({}, "2")
    assert decided(Policy(weights={"1": 3, "2": 1, "3": 0}), "123", "123")[0] == {"1": 0.75, "2": 0.25, "3": 0}


@pytest.mark.parametrize(
    ("ready", "serving", "expected"),
    [("123", "1", {"2": 0.75, "3": 0.25}), ("12", "1", {"1": 1}), ("3", "", {"3": 1}), ("", "", {})],
)
def test_half_a_plan_serves_only_where_nothing_else_does(ready, serving, expected):
    assert decided(WEIGHTS, "123", ready, serving=serving)[0] == expected


def test_what_serves_waits_for_a_newer_version_unless_it_has_been_removed():
    assert decided(Policy(), "123", ready="12", pending="3", serving="2") == ({"2": 1}, "32")
    assert decided(Policy(), "13", ready="2", pending="13", serving="2") == ({"2": 1}, "312")
    assert decided(Policy(), "13", ready="12", pending="3", serving="2") == ({"1": 1}, "31")


@pytest.mark.parametrize("policy", [None, Policy(pin=9), WEIGHTS])
def test_a_restart_falls_back_on_what_served_before_it(policy):
    assert decided(policy, "123", ready="12", recorded="1")[0] == {"1": 1}


def test_a_restart_waits_for_a_new_version_but_not_for_ever():
    assert decided(Policy(pin=2), "12", ready="1", pending="2", recorded="1") == ({}, "2")
    assert decided(Policy(pin=2), "12", ready="1", pending="2", recorded="1", overdue=True) == ({"1": 1}, "21")


def test_a_policy_that_cannot_be_read_is_not_guessed_at_unless_there_is_one_version():
    assert (decided(None, "12", ready="12")[0], decided(None, "1", ready="1")[0]) == ({}, {"1": 1})


@pytest.mark.parametrize(
    "text",
    [
        *("", "pin = ", "pinn = 1", "pin = 1.10", "pin = true", "pin = 1\nweights = {1 = 1}", "[weights]"),
        *("weights = {1 = 0}", "weights = {1 = -1, 2 = 2}", "weights = {1 = nan}", "weights = {1 = inf}"),
    ],
)
def test_a_mistake_in_a_policy_names_its_file(text):
    with pytest.raises(ConfigError, match=r"versions\.toml"):
        parse_policy(text.encode(), Path("versions.toml"))
