import pytest

from serrate.errors import ConfigError
from serrate.serving.version_policy import Policy, plans, read_policy, settled


def test_versions_are_tried_newest_first_by_number():
    assert plans(Policy(), ["9", "10", "v11", "9.2"]) == [{"v11": 1}, {"10": 1}, {"9.2": 1}, {"9": 1}]


def test_a_pin_or_weights_leave_nothing_to_fall_back_on():
    assert plans(Policy(pin=2), ["1", "3"]) == [{"2": 1}]
    assert plans(Policy(weights={"1": 3, "2": 1, "3": 0}), ["1"]) == [{"1": 0.75, "2": 0.25, "3": 0}]


@pytest.mark.parametrize(
    ("loaded", "serving", "expected"),
    [
        ("123", {"1": 1}, {"2": 0.75, "3": 0.25}),
        ("12", {"1": 1}, {"1": 1}),
        ("3", {}, {"3": 1}),
        ("", {}, {}),
    ],
)
def test_half_a_plan_serves_only_where_nothing_else_does(loaded, serving, expected):
    assert settled({"2": 0.75, "3": 0.25}, list(loaded), serving) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("", "pin = ", "pinn = 1", "pin = 1.10", "pin = true", "pin = 1\nweights = {1 = 1}", "[weights]"),
        *("weights = {1 = 0}", "weights = {1 = -1, 2 = 2}", "weights = {1 = nan}", "weights = {1 = inf}"),
    ],
)
def test_a_mistake_in_a_policy_names_its_file(tmp_path, text):
    (tmp_path / "versions.toml").write_text(text)
    with pytest.raises(ConfigError, match=r"versions\.toml"):
        read_policy(tmp_path / "versions.toml")
