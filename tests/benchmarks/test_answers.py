"""The check that every server's answers must pass before it is timed."""

import pytest

from benchmarks.servers import require_same

EAGER = {"a": 0.9, "b": 0.50001, "c": 0.5}


def test_items_that_nearly_tie_may_change_places():
    require_same({"a": 0.9, "c": 0.50001, "b": 0.5}, EAGER)


@pytest.mark.parametrize(
    "found",
    [
        pytest.param({"a": 0.9, "b": 0.5, "d": 0.5}, id="another item"),
        pytest.param({"a": 0.9, "b": 0.5}, id="too few"),
        pytest.param({"b": 0.9, "a": 0.5, "c": 0.5}, id="another item's score"),
        pytest.param({"b": 0.5, "c": 0.5, "a": 0.9}, id="not best first"),
    ],
)
def test_a_wrong_ranking_is_refused(found):
    with pytest.raises(AssertionError):
        require_same(found, EAGER)
