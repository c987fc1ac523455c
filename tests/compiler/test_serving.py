"""The preparing process and the cache, through a real server on a repository."""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch

from tests import exports
from tests.callers import traffic, wait_for_more
from tests.compiler import fault_operator
from tests.repository.test_following import expect
from tests.servers import serving

IDS, WIDTH, DAMAGED_BYTES = 256, 16, 4096
ITEMS = torch.arange(IDS)
REQUEST = {"inputs": {"item": ITEMS.tolist()}}


def ship(folder, version, fault="none"):
    """Returns the eager model."""
    torch.manual_seed(version)
    model = exports.Model(
        lambda m, item: torch.ops.serrate_tests.fault(m.head(m.table(item)).squeeze(-1), fault),
        table=torch.nn.Embedding(IDS, WIDTH),
        head=torch.nn.Linear(WIDTH, 1),
    )
    (new := folder / "models/ranker/.new").mkdir(parents=True)
    exports.save(new / "model.pt2", model, {"item": ITEMS[:3].clone()})
    new.rename(new.with_name(str(version)))
    return model


@contextmanager
def serving_from(folder, *flags):
    """Its `callers()` are the ids of the processes that have run a model, other than its workers."""
    (callers := folder / "callers").mkdir(exist_ok=True)
    path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"PYTHONPATH": os.pathsep.join(path), "TEST_CALLERS": str(callers)}
    flags += ("--cache-dir", folder / "cache", "--device", "cpu", "--import", fault_operator.__name__)
    with serving(folder / "models", *flags, command=(sys.executable, "-m", "serrate"), env=env) as server:
        workers = {child.pid for name, child in server.children().items() if name.startswith("worker")}
        server.wait_for(lambda: workers <= {int(file.name) for file in callers.iterdir()})  # each has warmed up
        server.workers = workers
        server.callers = lambda: {int(file.name) for file in callers.iterdir()} - workers
        yield server
    shutil.rmtree(callers)


def test_two_workers_prepare_once_and_a_restart_rebuilds_a_damaged_table(tmp_path):
    model = ship(tmp_path, 1)
    with serving_from(tmp_path, "--workers", 2) as server:
        assert (len(server.workers), len(server.callers())) == (2, 1)
        exports.assert_close(server.predict(REQUEST)["output"], model(ITEMS))

    (data,) = (tmp_path / "cache").rglob("data.bin")
    table = model.table.weight.detach().numpy().tobytes()
    with data.open("r+b") as file:
        file.seek(file.read().index(table) + DAMAGED_BYTES)
        file.write(bytes(DAMAGED_BYTES))

    with serving_from(tmp_path) as server:
        exports.assert_close(server.predict(REQUEST)["output"], model(ITEMS))
        assert len(server.callers()) == 1
        assert table in data.read_bytes()


@pytest.mark.slow
def test_a_load_that_crashes_hoards_or_hangs_is_a_problem_while_the_old_version_serves(tmp_path):
    eager = {"1": ship(tmp_path, 1)(ITEMS)}
    flags = ("--poll-seconds", 0.05, "--prepare-seconds", 15, "--prepare-bytes", fault_operator.MEMORY_LIMIT)
    faults = {2: ("crash", "SIGSEGV"), 3: ("hoard", "--prepare-bytes"), 4: ("hang", "--prepare-seconds")}
    with serving_from(tmp_path, *flags) as server:
        server.wait_for(lambda: not any(map(psutil.pid_exists, server.callers())))  # version 1's lingers for a moment
        with traffic(server, lambda _: REQUEST, callers=1) as outcomes:
            for version, (fault, named) in faults.items():
                ship(tmp_path, version, fault)
                assert named in expect(server, {"1": 1}, [str(version)])[str(version)]
                assert server.metric("serrate_model_load_failed", version=str(version)) == 1
                assert not any(map(psutil.pid_exists, server.callers()))
                wait_for_more(server, outcomes, 5)
                shutil.rmtree(tmp_path / f"models/ranker/{version}")
            eager["5"] = ship(tmp_path, 5)(ITEMS)
            expect(server, {"5": 1})
            wait_for_more(server, outcomes, 5)
        assert server.metric("serrate_process_restarts_total") == 0
    assert {outcome.status for outcome in outcomes} == {200}
    assert {outcome.answer["version"] for outcome in outcomes} == set(eager)
    for outcome in outcomes:
        exports.assert_close(outcome.answer["outputs"]["output"], eager[outcome.answer["version"]])
