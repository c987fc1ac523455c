"""Which tables go on a GPU, as pure logic."""

import random

import pytest

from serrate.core.profile import Profile, RequestKind, Sparse
from serrate.core.report import Read, Report, TableReads
from serrate.engine.placement import ITEM_VALUES, Memory, Placement

GB = 10**9
H100 = Memory(80 * GB, 80 * GB)


def report(unfused=GB // 10, whole=(), **tables):
    """Each table has its gigabytes and its usual ids in a row, and a feature of its own name."""
    reads = (TableReads(name, int(gb * GB), (Read(name, ids),), name in whole) for name, (gb, ids) in tables.items())
    return Report("cpu", "fused", "", (), 0, "2.9", (), reads=tuple(reads), unfused_bytes=unfused)


def profile(kinds, **lengths):
    return Profile(1, 0, 1, 1, 100, 0, 100, kinds, {name: Sparse(lengths=own) for name, own in lengths.items()}, {})


def test_all_tables_go_on_a_gpu_that_has_room():
    placed = Placement.of(report(a=(30, 1), b=(40, 1)), None).within(H100)
    assert (placed.on_host, placed.share_of_lookups) == (frozenset(), 1)
    assert Placement.of(report(a=(0.01, 1)), None).within(Memory(2 * GB, 80 * GB)).on_gpu == {"a"}


def test_those_that_save_most_for_their_bytes_come_first_and_smaller_ones_fill_up():
    tables = report(huge=(100, 90), users=(40, 1), history=(40, 10), country=(0.001, 1), rare=(20, 0.1))
    assert Placement.of(tables, None).within(H100).on_gpu == {"history", "country", "rare"}


def test_a_profile_outweighs_the_usual_lengths():
    tables, kinds = report(a=(40, 10), b=(40, 1)), [RequestKind((), {1: 100})]
    assert Placement.of(tables, None).within(H100).on_gpu == {"a"}
    assert Placement.of(tables, profile(kinds, a={2: 10}, b={1: 100})).within(H100).on_gpu == {"b"}


def test_a_column_that_a_request_shares_counts_once_for_all_its_rows():
    seen = profile([RequestKind(("user",), {200: 100})])
    placed = Placement.of(report(user=(35, 1), item=(45, 1)), seen).within(H100)
    assert (placed.on_gpu, [each.lookups for each in placed.demands]) == ({"item"}, [1, 1 / 200])


def test_what_is_read_whole_comes_before_any_lookups():
    tables = report(whole=["tied"], tied=(30, 1), busy=(30, 500))
    assert Placement.of(tables, None, value_bytes=10 * GB).within(H100).on_gpu == {"tied", ITEM_VALUES}
    assert Placement.of(tables, None, True, 10 * GB).within(H100).on_gpu == {ITEM_VALUES}


def settled(placed, others=0):
    """Moves a model as a worker does, until it stays. Both copies are on the GPU during each move."""
    for moves in range(6):
        free = H100.total - others - placed.held_bytes
        if not (better := placed.improved(Memory(free, H100.total))):
            return placed, moves
        assert better.held_bytes < free
        placed = better
    pytest.fail("it never stays")


@pytest.mark.parametrize("seed", range(200))
def test_after_any_swap_the_new_version_ends_nearly_as_well_placed_as_at_a_start(seed):
    rng = random.Random(seed)

    def version():
        most = rng.choice([2, 6, 12, 40])
        return Placement.of(report(**{f"t{n}": (rng.uniform(0, most), rng.choice([1, 10])) for n in range(12)}), None)

    old, new = version().within(H100), version()
    beside = new.within(Memory(H100.total - old.held_bytes, H100.total))
    assert old.held_bytes + beside.held_bytes < H100.total - GB / 2
    assert settled(beside, old.held_bytes)[1] == 0
    after, moves = settled(beside)
    assert after.share_of_lookups >= new.within(H100).share_of_lookups - 0.25
    assert moves <= 3


@pytest.mark.parametrize("gigabytes", [41, 45, 60, 70])
def test_a_model_of_over_half_the_gpu_is_wholly_back_on_it_after_one_move(gigabytes):
    model = Placement.of(report(**{f"t{n}": (gigabytes / 50, 1) for n in range(50)}), None)
    beside = model.within(Memory(H100.total - model.within(H100).held_bytes, H100.total))
    after, moves = settled(beside)
    assert (bool(beside.on_host), after.on_host, moves) == (True, frozenset(), 1)


def test_a_model_gives_its_tables_up_only_once_for_room_that_does_not_come():
    model = Placement.of(report(small=(20, 1), large=(60, 6)), None)
    emptied = model.within(Memory(30 * GB, 80 * GB)).improved(Memory(55 * GB, 80 * GB))
    assert emptied.on_gpu == frozenset()
    again = emptied.improved(Memory(30 * GB, 80 * GB))
    assert (again.on_gpu, again.improved(Memory(55 * GB, 80 * GB))) == ({"small"}, None)
