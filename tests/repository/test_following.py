"""A real server that follows a repository of toy models."""

import asyncio
import logging
import re
import shutil

import pytest

from serrate.core.settings import Settings
from serrate.repository import follower
from serrate.repository.sources.disk import DiskSource
from serrate.serving.catalogue import Catalogue
from serrate.serving.loader import Loader
from serrate.serving.model import Model
from tests.callers import traffic, wait_for_more
from tests.server.http import gate_operator
from tests.server.http.gated import copy_toy, gated
from tests.server.http.test_predict import row

pytestmark = pytest.mark.slow


def ship(model, version, files=None):
    """The toy, with `files` beside it or in its place."""
    copy_toy(model / ".new/model.pt2")
    for name, text in (files or {}).items():
        (model / ".new" / name).write_text(text)
    (model / ".new").rename(model / str(version))


def following(tmp_path, *flags, **options):
    return gated(tmp_path, "--poll-seconds", 0.05, *flags, source=tmp_path / "models", **options)


def follow_here(source, cache_dir=None):
    """Follows a repository in this process, until its one model serves or has failed. Returns the problems."""

    async def follow():
        settings = Settings(device="cpu", compile=False, cache_dir=cache_dir, import_=(gate_operator.__name__,))
        catalogue = Catalogue()
        loader = Loader(catalogue, settings, lambda report: reconciling.report("here", report))
        reconciling = follower.Follower(DiskSource(source), settings, ["here"], lambda _, plan: loader.follow(plan))
        tasks = [asyncio.create_task(work) for work in (reconciling.run(), loader.run())]
        async with asyncio.timeout(120):
            while not (catalogue or catalogue.problems or any(task.done() for task in tasks)):
                await asyncio.sleep(0.01)
        for task in tasks:
            assert task.cancel(), task.exception()
        for model in catalogue:
            model.close()
        return catalogue.problems

    return asyncio.run(follow())


def expect(server, shares, failed=""):
    """Waits until these serve and those have failed, and returns the errors."""

    def errors():
        serving, problems = server.versions()
        return serving == shares and set(problems) == set(failed) and [problems]

    return server.wait_for(errors, 60)[0]


@pytest.mark.parametrize("layout", ["whole", pytest.param("split", marks=pytest.mark.slow)])
def test_pins_canaries_and_mistakes_in_them_lose_no_request(tmp_path, layout):
    model = tmp_path / "models/ads"
    policy = model / "versions.toml"
    ship(model, 1)
    ship(model, 2, {"model.profile.json": "no profile"})  # so that each load of it leaves a warning in the log
    ship(model, 10)
    with following(tmp_path, "--layout", layout) as server, traffic(server, row) as outcomes:
        expect(server, {"10": 1})
        policy.write_text("pin = 1")
        expect(server, {"1": 1})
        for text, said in [("pin = ", "not valid TOML"), ("pin = 2\nweights = {1 = 1}", "either pin or weights")]:
            policy.write_text(text)
            server.wait_for(lambda said=said: said in expect(server, {"1": 1}, [""])[""])

        policy.write_text("[weights]\n2 = 75\n3 = 25\n10 = 0")
        assert "not there" in expect(server, {"1": 1}, "3")["3"]
        warnings = server.wait_for(lambda: server.output.count("2/model.profile.json"))
        wait_for_more(server, outcomes, 200)
        ship(model, 3)
        expect(server, {"2": 0.75, "3": 0.25, "10": 0})
        assert server.output.count("2/model.profile.json") == warnings > 0  # it was not loaded again
        wait_for_more(server, outcomes)
        start = len(outcomes)
        wait_for_more(server, outcomes, 400)
        versions = [outcome.answer["version"] for outcome in outcomes[start:]]
        assert set(versions) == {"2", "3"}
        assert 0.1 < versions.count("3") / len(versions) < 0.4
        assert server.client.post("/models/ads/versions/10/predict", json=row(1)).json()["version"] == "10"

        policy.unlink()
        expect(server, {"10": 1})
        shutil.rmtree(model / "10")
        expect(server, {"3": 1})
    assert {outcome.status for outcome in outcomes} == {200}


def test_versions_that_fail_in_any_way_are_reported_until_a_newer_one_serves(tmp_path):
    model = tmp_path / "models/ads"
    ship(model, 1, {"model.pt2": "no archive"})
    with following(tmp_path, "--max-model-bytes", 100_000, loaded=False) as server:
        server.gate.write_text("open")
        assert "1/model.pt2" in expect(server, {}, "1")["1"]
        assert (server.status("/health/ready"), server.status("/health/live")) == (503, 200)
        ship(model, 2)
        expect(server, {"2": 1})
        ship(model, 3, {"model.toml": "[features.y]"})
        ship(model, 4, {"model.pt2": "0" * 99_900})  # there is room for it only if version 2 does not count
        errors = expect(server, {"2": 1}, "34")
        assert "features.y" in errors["3"]
        assert "needs 99.9 kB beside" in errors["4"]
        assert server.metric("serrate_model_load_failed") == 2
        assert server.output.count("can't serve version 3") == 1
        ship(model, 5)
        expect(server, {"5": 1})
        assert server.metric("serrate_model_load_failed") == server.metric("serrate_process_restarts_total") == 0


def test_models_come_and_go_but_a_lost_repository_takes_none_with_it(tmp_path):
    def status(name):
        return server.client.post(f"/models/{name}/predict", json=row(1)).status_code

    models = tmp_path / "models"
    ship(models / "ads", 1)
    with following(tmp_path, "--default-model", "feed") as server:
        ship(models / "feed", 1)
        server.wait_for(lambda: status("feed") == 200)
        assert server.client.post("/predict", json=row(1)).json()["model"] == "feed"
        (models / "ads").rename(models / ".ads")
        server.wait_for(lambda: status("ads") == 404)
        models.rename(tmp_path / "elsewhere")
        server.wait_for(lambda: "goes on serving" in server.output)
        assert status("feed") == 200


def test_a_slow_load_logs_its_progress(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(follower, "PROGRESS_EVERY_SECONDS", 0)
    caplog.set_level(logging.INFO, "serrate")
    ship(tmp_path / "models/ads", 1)
    assert follow_here(tmp_path / "models", tmp_path / "empty cache") == []
    assert re.search(r"'ads', version 1: .*B of .*B loaded", caplog.text)


def test_a_fault_of_serrates_own_in_a_load_is_only_that_versions_problem(tmp_path, monkeypatch):
    ship(tmp_path / "models/ads", 1)
    monkeypatch.setattr(Model, "__init__", lambda *_, **__: 1 / 0)
    (problem,) = follow_here(tmp_path / "models")
    assert "ZeroDivisionError" in problem.error
