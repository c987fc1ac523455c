import gc
import logging

import pytest
import torch
from serrate.engine.tables import Table, store

from serrate.engine import tables


@pytest.fixture(autouse=True)
def _always_map(monkeypatch):
    monkeypatch.setattr(tables, "MAP_FROM_BYTES", 0)


def table(name, values, reads=None):
    def chunks():
        if reads is not None:
            reads.append(name)
        yield from (row.numpy().tobytes() for row in values)

    return Table(name, *values.shape, values.dtype, "pooled", chunks)


def files(cache):
    return list((cache / "tables").glob("*.bin"))


def test_tables_of_one_width_and_dtype_share_a_matrix(tmp_path):
    values = {"a": torch.rand(3, 2), "wide": torch.rand(2, 5), "b": torch.rand(4, 2), "half": torch.rand(3, 2).half()}
    places = store([table(*pair) for pair in values.items()], "v1", tmp_path)
    assert all(torch.equal(places[name].table, values[name]) for name in values)
    assert places["a"].matrix is places["b"].matrix
    assert (len(places["a"].matrix.data), places["b"].first_row) == (7, 3)


def test_a_second_load_maps_the_first_ones_file_and_reads_nothing(tmp_path):
    values, reads = torch.rand(3, 2), []
    store([table("a", values, reads)], "v1", tmp_path)["a"].table.zero_()  # a write stays in its process
    assert torch.equal(store([table("a", values, reads)], "v1", tmp_path)["a"].table, values)
    assert reads == ["a"]


def test_a_new_version_gets_its_own_values_and_clears_only_files_that_nobody_maps(tmp_path):
    held = store([table("a", torch.full((3, 2), 1.0))], "v1", tmp_path)
    store([table("a", torch.full((3, 2), 2.0))], "v2", tmp_path)
    gc.collect()
    newest = store([table("a", torch.full((3, 2), 3.0))], "v3", tmp_path)
    assert len(files(tmp_path)) == 2
    assert (held["a"].table.mean(), newest["a"].table.mean()) == (1, 3)


def test_a_failed_write_leaves_no_file(tmp_path):
    def chunks():
        yield bytes(8)
        raise EOFError

    with pytest.raises(EOFError):
        store([Table("a", 3, 2, torch.float32, "pooled", chunks)], "v1", tmp_path)
    assert [path.name for path in (tmp_path / "tables").iterdir()] == ["lock"]


def test_without_a_writable_cache_the_tables_stay_in_memory(tmp_path, caplog):
    (tmp_path / "file").touch()
    values = torch.rand(3, 2)
    with caplog.at_level(logging.WARNING):
        assert torch.equal(store([table("a", values)], "v1", tmp_path / "file")["a"].table, values)
    assert "keeps its own copy" in caplog.text
