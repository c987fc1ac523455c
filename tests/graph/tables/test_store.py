import logging
import mmap
from functools import partial

import pytest
import torch
from torch import nn

from serrate.compiler import writing
from serrate.graph.tables.store import StoreWriter, chunks_of
from serrate.graph.tables.table import Table, first_rows
from tests.exports import Model, assert_close, load, save, score

IDS = torch.tensor([3, 0, 2])


def written(store):
    memory = mmap.mmap(-1, store.size)
    assert sum(map(memory.write, store.chunks())) == store.size
    return memory


def trained(seed):
    torch.manual_seed(seed)
    return Model(lambda m, item: m.table(item), table=nn.Embedding(4, 2))


def assert_scores_as(served, model):
    assert_close(score(served, {"inputs": {"item": IDS.tolist()}})[0]["output"], model(IDS))


@pytest.fixture
def archive(tmp_path):
    return save(tmp_path / "model.pt2", trained(0), {"item": IDS})


def test_tables_of_one_width_and_dtype_share_a_matrix():
    values = {"a": torch.rand(3, 2), "wide": torch.rand(2, 5), "b": torch.rand(4, 2), "half": torch.rand(3, 2).half()}
    tables = {name: Table(name, *own.shape, str(own.dtype).removeprefix("torch.")) for name, own in values.items()}
    assert first_rows(tables.values()) == {"a": 0, "wide": 0, "b": 3, "half": 0}

    store = StoreWriter()
    before = store.add(values["half"])
    whole, (_, b) = store.add_matrix([(tables[n], torch.float32, partial(chunks_of, values[n])) for n in "ab"])
    memory = written(store)
    assert torch.equal(whole.view(memory), torch.cat([values["a"], values["b"]]))
    assert torch.equal(b.view(memory), values["b"])
    assert torch.equal(before.view(memory), values["half"])


def test_a_table_is_packed_from_chunks_that_end_within_a_row():
    values, store = torch.rand(5, 3), StoreWriter()
    data = values.numpy().tobytes()
    chunks = [data[at : at + 7] for at in range(0, len(data), 7)]
    whole, _ = store.add_matrix([(Table("a", 5, 3, "float32", "fp16"), torch.float32, lambda: chunks)])
    assert torch.equal(whole.view(written(store)), values.half())


def test_a_second_load_maps_the_first_ones_file_and_reads_no_table(archive, tmp_path, monkeypatch):
    first = load(archive, cache_dir=tmp_path)
    first.opened.programs[0].weights["table.weight"].zero_()  # a write stays in its process
    monkeypatch.delattr(writing, "open_archive")
    assert_scores_as(load(archive, cache_dir=tmp_path), trained(0))


def test_a_new_version_at_the_same_path_gets_its_own_values(archive, tmp_path):
    old = load(archive, cache_dir=tmp_path)
    new = load(save(archive, trained(1), {"item": IDS}), cache_dir=tmp_path)
    assert_scores_as(old, trained(0))
    assert_scores_as(new, trained(1))


def test_without_a_writable_cache_a_temporary_folder_stands_in(archive, caplog):
    with caplog.at_level(logging.WARNING):
        assert_scores_as(load(archive, cache_dir=archive), trained(0))
    assert "a temporary folder stands in" in caplog.text
