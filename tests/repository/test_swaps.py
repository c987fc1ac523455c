"""Real archives that replace each other under load."""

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
    """An archive's bytes, and the eager model's scores for each request."""
    torch.manual_seed(seed)
    members = {"table": torch.nn.Embedding(IDS, 64), "head": torch.nn.Linear(64, 1)}
    model = exports.Model(lambda m, item: m.head(m.table(item)).squeeze(-1), **members)
    return exports.save(folder / "model.pt2", model, {"item": ITEMS[0]}).read_bytes(), model(ITEMS).detach()


def ship(model, version, data):
    (model / str(version)).mkdir(parents=True, exist_ok=True)
    (model / str(version) / "model.pt2").write_bytes(data)


def mapped_tables(server):
    return {each.path for child in server.children().values() for each in child.memory_maps() if ".bin" in each.path}


def assert_eager(outcomes, eager):
    assert {outcome.status for outcome in outcomes} == {200}
    found = [outcome.answer["outputs"]["output"] for outcome in outcomes]
    exports.assert_close(found, torch.stack([eager[o.answer["version"]][o.number % len(ITEMS)] for o in outcomes]))


@pytest.mark.parametrize("layout", ["whole", "split"])
def test_swaps_lose_no_request_free_the_old_tables_and_pass_over_broken_versions(tmp_path, layout):
    model, eager = tmp_path / "models/ranker", {}
    data, eager["0"] = export(tmp_path, 0)
    ship(model, 0, data)
    with serving(model.parent, "--layout", layout, "--workers", 2, "--poll-seconds", 0.05) as server:
        first = mapped_tables(server)
        assert len(first) == 1
        with traffic(server, request) as outcomes:
            wait_for_more(server, outcomes)
            for version in map(str, range(1, SWAPS + 1)):
                data, eager[version] = export(tmp_path, int(version))
                ship(model, version, data)
                server.wait_for(lambda v=version: any(o.status and o.answer.get("version") == v for o in outcomes[-9:]))
            server.wait_for(lambda: len(mapped_tables(server)) == 1)
            assert mapped_tables(server) != first

            data, eager["22"] = export(tmp_path, 22)
            ship(model, 21, data[:9_000_000] + bytes(100) + data[9_000_100:])
            ship(model, 22, data[: len(data) // 2])
            expect(server, {"20": 1}, ["21", "22"])
            for version in ("21", "22"):
                assert server.metric("serrate_model_load_failed", version=version) == 1
                assert f"can't serve version {version}" in server.output
            wait_for_more(server, outcomes)
            assert outcomes[-1].answer["version"] == "20"
            ship(model, 22, data)
            expect(server, {"22": 1})
            wait_for_more(server, outcomes)
        assert_eager(outcomes, eager)
        assert {outcome.answer["version"] for outcome in outcomes} == set(eager)
        assert server.metric("serrate_requests_total") == len(outcomes)
        assert server.metric("serrate_process_restarts_total") == 0
