"""Each kind of model gives its eager scores on a GPU."""

import sys
from collections import deque

import pytest
import torch

from serrate.core.collate import collate
from serrate.core.rows import FlaggedRows
from serrate.engine.engine import Engine
from serrate.engine.plan import Plan
from serrate.engine.precision import TOLERANCES
from serrate.engine.routing import Router
from serrate.wire.decode import Decoder
from serrate.wire.request import Limits
from tests.callers import traffic, wait_for_more
from tests.exports import load
from tests.gpu import kinds

pytestmark = pytest.mark.gpu

# The rows of each request, in each batch. Sizes fall and repeat, so that what an earlier batch left could show.
BATCHES = [[300], [1], [1], [1], [1], [20, 13], [2], [33], [9, 1, 23], [700, 500], [5]]
EXACT = 1e-4


@pytest.fixture
def device():
    """The settings that put a model on it."""
    return {"device": "cuda", "import_": tuple({"tests.gpu.stand_in"} & sys.modules.keys())}


def assert_near(found, expected, tolerance=EXACT):
    """Relative to the largest score."""
    largest = float(expected.abs().max())
    torch.testing.assert_close(torch.tensor(found), expected, rtol=0, atol=tolerance * max(0.1, largest))


def joined(served, bodies):
    decoder = Decoder(served.signature, Limits())
    return collate([decoder.decode_document(body).rows for body in bodies], served.signature)


def engines(served):
    """The one that would serve, and one for each rung, since the tuner may not choose it."""
    opened, found = served.opened, {"chosen": served.engine}
    router = Router(opened.programs, opened.recipes(False), opened.device)
    for name in router.recipes:
        plain, *shared = (Plan.of(router.route(number, name)).routes for number in range(len(opened.programs)))
        found[name] = Engine(Plan(plain, tuple((own[0].program.shared, own) for own in shared)), opened.device)
    return found


def check(tmp_path, device, build, tolerance=EXACT, **settings):
    """Runs every rung one batch at a time, and with batches in flight. Gives all the stages that there were."""
    kind = kinds.make(build)
    served = load(kind.save(tmp_path / "model.pt2"), **device | {"batch_rows": 1280} | settings)
    assert served.report.device != "cpu"
    assert served.report.fallbacks == {}
    assert bool(kind.shared) <= (len(served.opened.programs) > 1)
    cases = [[kind.request(rows, 10 * at + n) for n, rows in enumerate(own)] for at, own in enumerate(BATCHES)]
    batches, stages = [joined(served, [body for body, _ in case]) for case in cases], set()
    for name, engine in engines(served).items():
        stages |= {stage for route in engine.plan.report() for stage in route.stages}
        for depth in (1, engine.in_flight):
            print(f"{name}, with {depth} in flight")  # for a failure's report
            staged, scores = deque(), []
            for batch in batches:
                staged.append(engine.prepare(batch.rows))
                scores += [engine.run(staged.popleft())] if len(staged) == depth else []
            scores += map(engine.run, staged)
            for batch, case, found in zip(batches, cases, scores, strict=True):
                parts = [torch.tensor(part["output"].values) for part in batch.split(found)]
                assert_near(torch.cat(parts).tolist(), torch.cat([expected for _, expected in case]), tolerance)
        assert {engine.plan.route_for(batch.rows).failure for batch in batches} == {None}
    return stages


def has(stages, word):
    return any(word in stage for stage in stages)


@pytest.mark.parametrize(
    "build", [kinds.bags, kinds.fields, kinds.attention, kinds.shared_history, kinds.shared_tower, kinds.guarded]
)
def test_a_model_of_fixed_shapes_gives_eager_scores_in_cuda_graphs(tmp_path, device, build):
    assert has(check(tmp_path, device, build), "CUDA graph")


def test_a_jagged_model_gives_eager_scores(tmp_path, device):
    check(tmp_path, device, kinds.jagged)


def test_triton_looks_up_with_cuda_graphs_turned_off(tmp_path, device):
    stages = check(tmp_path, device, kinds.bags, cuda_graphs=False)
    assert (has(stages, "triton"), has(stages, "CUDA graph")) == (True, False)


@pytest.mark.parametrize("build", [kinds.bags, kinds.shared_history])
def test_tables_may_stay_on_the_host(tmp_path, device, build):
    assert not has(check(tmp_path, device, build, tables_on_host=True), "triton")


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 2e-2), ("int8", 3e-2), ("int4", 0.3)])
def test_smaller_tables_move_scores_only_by_their_rounding(tmp_path, device, dtype, tolerance):
    check(tmp_path, device, kinds.bags, tolerance, table_dtype=dtype)


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
def test_a_lower_precision_keeps_its_tolerance(tmp_path, device, precision):
    assert has(check(tmp_path, device, kinds.bags, TOLERANCES[precision], precision=precision), precision)


def test_an_index_out_of_range_flags_its_row_alone_and_the_device_lives(tmp_path, device):
    kind = kinds.make(kinds.guarded)
    served = load(kind.save(tmp_path / "model.pt2"), **device)
    (body, expected), bad = kind.request(5, 0), {"inputs": {"a": [2**20], "b": [2**20]}}
    for engine in engines(served).values():
        for bodies, row in (([body, bad], 5), ([bad, body], 0)):
            with pytest.raises(FlaggedRows) as flagged:
                engine.score(joined(served, bodies).rows)
            assert list(flagged.value.causes) == [row]
            assert_near(flagged.value.scores["output"].values[int(not row) :][:5], expected)
        assert_near(engine.score(joined(served, [body]).rows)["output"].values, expected)


def test_a_split_server_gives_each_version_its_eager_scores_under_load_across_a_swap(tmp_path, device):
    from tests.servers import serving

    versions, folder = {version: kinds.make(kinds.bags, int(version)) for version in "12"}, tmp_path / "models/ranker"
    cases = {name: [kind.request(rows, rows) for rows in (1, 2, 7, 30, 100)] for name, kind in versions.items()}
    for name, kind in versions.items():
        (tmp_path / name).mkdir()
        kind.save(tmp_path / name / "model.pt2")
    folder.mkdir(parents=True)
    (tmp_path / "1").rename(folder / "1")
    flags = ["--device", device["device"], *(f"--import={module}" for module in device["import_"])]
    with serving(folder.parent, *flags, "--layout", "split", "--workers", 2, "--poll-seconds", 0.05) as server:
        with traffic(server, lambda number: cases["1"][number % 5][0], callers=8) as outcomes:
            (tmp_path / "2").rename(folder / "2")
            server.wait_for(lambda: any(each.status and each.answer.get("version") == "2" for each in outcomes[-9:]))
            wait_for_more(server, outcomes, 200)
        assert {outcome.status for outcome in outcomes} == {200}, server.output
        assert {outcome.answer["version"] for outcome in outcomes} == {"1", "2"}
        for number, _, answer in outcomes:
            assert_near(answer["outputs"]["output"], cases[answer["version"]][number % 5][1])
        for model in server.client.get("/models").json()["models"]:
            assert model["engine"]["device"] != "cpu"
            assert not model["engine"]["fallbacks"]
        assert server.metric("serrate_process_restarts_total") == 0
