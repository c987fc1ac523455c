"""A real server whose GPU, the stand-in, has less memory than the model's tables."""

import pytest
import torch

import serrate
from tests.callers import traffic, wait_for_more
from tests.gpu.checks import ONE_BATCH, count_batches, on_stand_in, wait_for_load
from tests.gpu.dlrm import dlrm

pytestmark = pytest.mark.slow

SMALL_GPU = {"STAND_IN_BYTES": str(400_000_000)}
HEIGHTS = 50, 900_000, 60, 900_001, 900_002, 900_003  # 115 MB in each of the four large tables
ON_THE_HOST = ["bags.e.weight", "bags.f.weight"]


def requests_for(kind):
    return [kind.request(rows, rows) for rows in (1, 2, 3, 7)]


def engine(server):
    return server.client.get("/models/dlrm").json()["engine"]


def scored_as(outcome, expected):
    """The version that answered, and which of the eager models has those scores."""
    assert outcome.status == 200, outcome
    found = torch.tensor(outcome.answer["outputs"]["output"])
    (state,) = (at for at, own in enumerate(expected) if torch.allclose(found, own[outcome.number % 4][1], atol=1e-5))
    return outcome.answer["version"], state


def assert_one_copy_each_way(server, requests):
    columns = [body["inputs"] for body, _ in requests]
    rows = [[dict(zip(own, row, strict=True)) for row in zip(*own.values(), strict=True)] for own in columns]
    cases = [{"instances": own, "outputs": {}} for own in rows]
    assert count_batches(server, "dlrm", {"cases": cases}) == ONE_BATCH
    assert engine(server)["fallbacks"] == {}


def test_it_serves_with_no_flag_takes_a_delta_and_is_swapped_under_load(tmp_path):
    folder, first, second = tmp_path / "models/dlrm", dlrm(HEIGHTS, 32), dlrm(HEIGHTS, 32, seed=1)
    for kind, place in ((first, folder / "1"), (second, tmp_path / "2")):
        place.mkdir(parents=True)
        kind.save(place / "model.pt2")
    expected = [requests := requests_for(first)]
    with on_stand_in(folder.parent, "--poll-seconds", 0.1, env=SMALL_GPU) as server:
        wait_for_load(server, "dlrm")
        assert engine(server)["weight_bytes"] > int(SMALL_GPU["STAND_IN_BYTES"])
        assert engine(server)["tables_on_host"] == ON_THE_HOST
        assert "triton and native lookup in a CUDA graph" in engine(server)["routes"][0]["stages"]
        assert_one_copy_each_way(server, requests)

        with traffic(server, lambda number: requests[number % 4][0], callers=2) as outcomes:
            wait_for_more(server, outcomes, 10)
            rows = {f"bags.{name}.weight": (range(3, 40), torch.randn(37, 32)) for name in "acdf"}
            for name, (ids, own) in rows.items():
                first.model.get_parameter(name)[list(ids)] = own
            expected.append(requests_for(first))
            serrate.export_delta(folder / "1/deltas/1.safetensors", {n: (list(i), r) for n, (i, r) in rows.items()})
            server.wait_for(lambda: scored_as(outcomes[-1], expected) == ("1", 1))
            wait_for_more(server, outcomes, 10)

            expected.append(requests_for(second))
            (tmp_path / "2").rename(folder / "2")
            server.wait_for(lambda: "version 2 now has" in server.output)  # so it began with less of the GPU
            server.wait_for(lambda: engine(server)["tables_on_host"] == ON_THE_HOST)
            wait_for_more(server, outcomes, 10)
        assert {scored_as(outcome, expected) for outcome in outcomes} == {("1", 0), ("1", 1), ("2", 2)}
        assert_one_copy_each_way(server, requests)
        assert server.metric("serrate_requests_total") >= len(outcomes)
        assert server.metric("serrate_process_restarts_total") == 0
