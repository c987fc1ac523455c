import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serrate.core.report import TableReport
from serrate.engine.shards.placement import NODE_SHARE, SLACK, Part, bytes_of, place, place_on_nodes
from serrate.errors import ConfigError


def tables(*shapes):
    return [TableReport(f"t{at}", r, w, "float32", 4 * r * w, (), True) for at, (r, w) in enumerate(shapes)]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 10**9) | st.integers(1, 9), st.integers(1, 256)), max_size=12), st.integers(1, 9)
)
def test_every_row_is_placed_once_and_no_shard_has_much_more_than_its_share(shapes, shards):
    placed = place(tables(*shapes), shards)
    assert len(placed) <= shards
    for table in tables(*shapes):
        parts = sorted(part for own in placed for part in own if part.table == table.name)
        ends = [part.first_row + part.rows for part in parts]
        assert [*(part.first_row for part in parts), table.rows] == [0, *ends]
        assert all(part.rows > 0 and part.bytes == 4 * part.rows * table.width for part in parts)
    share = sum(map(bytes_of, placed)) / shards + 1
    assert all(0 < bytes_of(own) <= max(share * SLACK, share + 4 * 256) for own in placed)


def test_tables_stay_whole_where_that_is_nearly_even():
    placed = place(tables((50, 1), (30, 1), (22, 1)), 2)
    assert [[(part.table, part.rows) for part in own] for own in placed] == [[("t0", 50)], [("t1", 30), ("t2", 22)]]


def test_only_the_table_that_is_too_large_is_split():
    assert place(tables((10, 1), (90, 1)), 2) == [
        [Part("t1", 0, 50, 200)],
        [Part("t1", 50, 40, 160), Part("t0", 0, 10, 40)],
    ]


def test_nodes_get_the_fewest_shards_that_fit_them():
    hundred_gigabytes = tables(*[(39_062_500, 128)] * 5)
    placed = place_on_nodes(hundred_gigabytes, 32 * 10**9)
    assert len(placed) == 6
    assert max(map(bytes_of, placed)) <= 32e9 * NODE_SHARE


def test_nodes_that_could_not_hold_one_row_are_refused():
    with pytest.raises(ConfigError, match="nodes of 100 B"):
        place_on_nodes(tables((3, 128)), 100)
