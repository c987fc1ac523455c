"""Real archives that replace each other under load."""

import shutil

import pytest
import torch

from tests import exports
from tests.callers import traffic, wait_for_more
from tests.repository.test_following import expect
from tests.servers import serving

pytestmark = pytest.mark.slow

IDS, SWAPS = 70_000, 20  # a table large enough to be mapped from a file
ITEMS = torch.arange(0, IDS, 700).view(-1, 2)  # (requests, rows)


def request(number):
    return {"inputs": {"item": ITEMS[number % len(ITEMS)].tolist()}}


def export(folder, seed):
    """An archive, and the eager model's scores for each request."""
    torch.manual_seed(seed)
    members = {"table": torch.nn.Embedding(IDS, 64), "head": torch.nn.Linear(64, 1)}
    model = exports.Model(lambda m, item: m.head(m.table(item)).squeeze(-1), **members)
    return exports.save(folder / f"{seed}.pt2", model, {"item": ITEMS[0]}), model(ITEMS).detach()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return [export(folder, seed) for seed in range(4)]


def place(model, version):
    (model / str(version)).mkdir(parents=True, exist_ok=True)
    return model / str(version) / "model.pt2"


def mapped_tables(server):
    return {each.path for child in server.children().values() for each in child.memory_maps() if ".bin" in each.path}


def assert_eager(outcomes, eager):
    assert {outcome.status for outcome in outcomes} == {200}
    found = [outcome.answer["outputs"]["output"] for outcome in outcomes]
    exports.assert_close(found, torch.stack([eager[o.answer["version"]][o.number % len(ITEMS)] for o in outcomes]))


@pytest.mark.parametrize("layout", ["whole", "split"])
def test_swaps_lose_no_request_free_the_old_tables_and_pass_over_broken_versions(tmp_path, trained, layout):
    def ship(version):
        """Three archives take turns, and keep their times, so that each is prepared only once."""
        archive, eager[version] = trained[int(version) % 3]
        shutil.copy2(archive, place(model, version))

    model, eager = tmp_path / "models/ranker", {}
    ship("0")
    flags = "--layout", layout, "--workers", 2, "--poll-seconds", 0.05, "--cache-dir", tmp_path / "cache"
    with serving(model.parent, *flags) as server:
        first = mapped_tables(server)
        assert len(first) == 1
        with traffic(server, request) as outcomes:
            wait_for_more(server, outcomes)
            for version in map(str, range(1, SWAPS + 1)):
                ship(version)
                server.wait_for(lambda v=version: any(o.status and o.answer.get("version") == v for o in outcomes[-9:]))
            server.wait_for(lambda: len(mapped_tables(server)) == 1)
            assert mapped_tables(server) != first

            archive, eager["22"] = trained[3]
            data = archive.read_bytes()
            place(model, 21).write_bytes(data[:9_000_000] + bytes(100) + data[9_000_100:])
            place(model, 22).write_bytes(data[: len(data) // 2])
            expect(server, {"20": 1}, ["21", "22"])
            for version in ("21", "22"):
                assert server.metric("serrate_model_load_failed", version=version) == 1
                assert f"can't serve version {version}" in server.output
            wait_for_more(server, outcomes)
            assert outcomes[-1].answer["version"] == "20"
            place(model, 22).write_bytes(data)
            expect(server, {"22": 1})
            wait_for_more(server, outcomes)
        assert_eager(outcomes, eager)
        assert {outcome.answer["version"] for outcome in outcomes} == set(eager)
        assert server.metric("serrate_requests_total") == len(outcomes)
        assert server.metric("serrate_process_restarts_total") == 0
