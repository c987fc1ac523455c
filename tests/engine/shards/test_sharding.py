"""Sharded tables against the eager model, with shards that live in this process."""

import gc
import random
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from serrate.cli.main import app
from serrate.core.settings import Settings
from serrate.engine.shards.backend import fill
from serrate.engine.shards.reading import read_shard
from serrate.errors import ConfigError, LoadError
from tests.exports import Model, assert_close, flat, load, save, score, starts
from tests.shared import shared_export

pytestmark = pytest.mark.slow

EXAMPLE = {"f_values": flat([[1, 2], [], [4]]), "f_offsets": starts([[1, 2], [], [4]])}


class LocalShards:
    def __call__(self, plans):
        self.plans, self.shards, self.rounds, self.discarded = plans, list(map(read_shard, plans)), [], False
        self.checksums = [shard.checksums for shard in self.shards]
        return self

    def pool(self, orders):
        self.rounds.append([fill(own, shard.matrices) for own, shard in zip(orders, self.shards, strict=True)])
        return self.rounds[-1]

    def discard(self):
        self.discarded = True


def sharded(path, count=3, shards=None):
    return load(path, start=shards or LocalShards(), shards=count)


def bag_model(mode="sum", dtype=torch.float32, modulus=None, seed=0):
    def forward(m, f_values, f_offsets):
        return m.bag(f_values % modulus if modulus else f_values, f_offsets)

    torch.manual_seed(seed)
    return Model(forward, bag=nn.EmbeddingBag(5000, 8, mode=mode, dtype=dtype))


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return save(tmp_path_factory.mktemp("sharding") / "model.pt2", bag_model(), EXAMPLE)


@pytest.mark.parametrize(
    ("mode", "dtype", "modulus", "tolerance"),
    [
        ("mean", torch.float32, None, 1e-5),
        ("max", torch.float32, None, 0),
        ("sum", torch.float64, 4999, 1e-12),
        ("mean", torch.float16, None, 2e-3),
        ("sum", torch.bfloat16, None, 5e-2),
    ],
)
def test_a_table_split_by_rows_gives_the_eager_scores(tmp_path, mode, dtype, modulus, tolerance):
    model, shards, rng = bag_model(mode, dtype, modulus), LocalShards(), random.Random(0)
    served = sharded(save(tmp_path / "model.pt2", model, EXAMPLE), 3, shards)
    assert [len(shard.matrices[0].data) for shard in shards.shards] == [1667, 1667, 1666]
    edges = [[0], [1666], [1667], [3333, 3334], [4999], [], [0, 0, 4999]]
    drawn = [[rng.randrange(10**9 if modulus else 5000) for _ in range(rng.randrange(6))] for _ in range(200)]
    for lists in (edges, drawn, [[], []], [[7]]):
        expected = model(flat(lists), starts(lists)).detach().double().numpy()
        assert_close(score(served, {"inputs": {"f": lists}})[0]["output"], expected, tolerance)


@pytest.mark.parametrize("name", ["ir_weighted_mean", "ir_position_weighted", "ir_vbe", "movielens", "plain_sequence"])
def test_exports_give_the_eager_scores_with_one_round_of_calls_a_batch(name):
    (path, truth), shards = shared_export(name), LocalShards()
    served = sharded(path, 5, shards)
    for case in [case for case in truth["cases"] if len(case["instances"]) <= truth.get("max_batch", 1000)]:
        shards.rounds.clear()
        (found,) = score(served, {"instances": case["instances"]})
        assert len(shards.rounds) == 1
        for output, rows in case["outputs"].items():
            assert_close(found[output], rows, truth["tolerance"])


def test_a_shard_answers_with_a_vector_for_each_bag_and_not_with_rows(archive):
    served = sharded(archive, 2, shards := LocalShards())
    score(served, {"inputs": {"f": [list(range(100)), [1, 4999], []]}})
    assert [[vectors.shape for vectors in answer] for answer in shards.rounds[-1]] == [[(2, 8)], [(1, 8)]]


def test_an_unfused_table_stays_local_with_a_warning_and_the_file_is_let_go(tmp_path):
    def forward(m, f_values, f_offsets):
        return m.bag(f_values, f_offsets) + m.other(f_values // 2, f_offsets)

    model = Model(forward, bag=nn.EmbeddingBag(50, 8), other=nn.EmbeddingBag(25, 8))
    path = save(tmp_path / "model.pt2", model, EXAMPLE)
    served = sharded(path)
    assert served.report.weight_bytes == model.other.weight.nbytes
    assert "holds 800 B of tables: other.weight" in served.report.warnings[-1]
    gc.collect()
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert_close(score(served, {"inputs": {"f": [[3, 49]]}})[0]["output"], model(flat([[3, 49]]), starts([[3, 49]])))


def test_a_shard_takes_a_copy_of_the_archive_but_not_a_retrained_one(archive, tmp_path):
    path = Path(shutil.copy2(archive, tmp_path))
    sharded(path, 2, shards := LocalShards())
    shutil.copy(archive, path)
    assert read_shard(shards.plans[1]).checksums == shards.checksums[1]
    save(path, bag_model(seed=1), EXAMPLE)
    with pytest.raises(LoadError, match="not the file that was planned"):
        read_shard(shards.plans[1])


def test_one_wrong_bit_in_a_split_table_is_found(archive, tmp_path):
    data, shards = bytearray(archive.read_bytes()), LocalShards()
    data[data.index(bag_model().bag.weight[3500].detach().numpy().tobytes())] ^= 1
    (tmp_path / "model.pt2").write_bytes(data)
    with pytest.raises(LoadError, match=r"damaged \('bag.weight' fails its checksum"):
        sharded(tmp_path / "model.pt2", 3, shards)
    assert shards.discarded


@pytest.mark.filterwarnings("ignore:No complete tensor")
def test_a_table_that_is_a_slice_of_a_larger_tensor_is_checked_too(tmp_path):
    class MisreadingShards(LocalShards):
        def __call__(self, plans):
            path.write_bytes(damaged)
            super().__call__(plans)
            path.write_bytes(whole)
            return self

    model = bag_model()
    model.bag.weight = nn.Parameter(torch.randn(6000, 8)[500:5500])
    whole = (path := save(tmp_path / "model.pt2", model, EXAMPLE)).read_bytes()
    assert len(whole) > 6000 * 8 * 4
    found = score(sharded(path), {"inputs": {"f": [[3500]]}})[0]["output"]
    assert_close(found, model.bag.weight[3500:3501].detach())
    damaged = bytearray(whole)
    damaged[whole.index(model.bag.weight[3500].detach().numpy().tobytes())] ^= 1
    with pytest.raises(LoadError, match="fails its checksum"):
        sharded(path, 3, MisreadingShards())
    path.write_bytes(damaged)
    with pytest.raises(LoadError, match="fails its checksum"):
        sharded(path)


def test_a_compressed_archive_is_refused(archive, tmp_path):
    with (
        zipfile.ZipFile(archive) as plain,
        zipfile.ZipFile(tmp_path / "model.pt2", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    with pytest.raises(LoadError, match="is compressed"):
        sharded(tmp_path / "model.pt2")


def test_shards_that_answer_wrongly_are_caught_before_any_caller_is(archive):
    class Swapped(LocalShards):
        def __call__(self, plans):
            super().__call__(plans).shards.reverse()
            return self

    with pytest.raises(LoadError, match="gave other scores"):
        sharded(archive, 2, Swapped())


def test_shards_and_smaller_tables_do_not_go_together():
    with pytest.raises(ConfigError, match="leave --table-dtype out"):
        Settings(shards=2, table_dtype="int8")


def test_inspect_shows_the_plan_for_nodes_of_a_given_size(archive):
    def inspect(*flags):
        return CliRunner().invoke(app, ["inspect", str(archive), "--plan", *flags], catch_exceptions=False).output

    page = " ".join(inspect("--node-memory", "100kB").split())
    assert "160 kB with --shards 3 largest shard 53.3 kB, which fits" in page
    assert "1 53.3 kB bag.weight 1667 to 3333" in page
    assert "does not fit" in inspect("--node-memory", "0.1MiB", "--shards", "2")
    with pytest.raises(ConfigError, match="must be a size"):
        inspect("--node-memory", "lots")
