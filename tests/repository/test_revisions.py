"""Files that arrive late, change or break under one real server with two workers, and then under its restart."""

import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch

from tests import exports
from tests.compiler import fault_operator
from tests.repository.ramps import ITEMS, VOCABULARY, answers, archive, delta, items, put, restart_a_worker
from tests.servers import serving

pytestmark = pytest.mark.slow


class Site:
    """Each test has a model of its own name."""

    def __init__(self, folder):
        self.models, self._cache, self._stack = folder / "models", folder / "cache", ExitStack()
        put(self.models, {"first/1/model.pt2": archive()})

    def start(self):
        self.stop()
        flags = "--workers", 2, "--device", "cpu", "--poll-seconds", 0.05, "--cache-dir", self._cache
        flags += "--import", fault_operator.__name__
        env = {"PYTHONPATH": f"{Path(__file__).parents[2]}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")}
        self.server = self._stack.enter_context(
            serving(self.models, *flags, command=(sys.executable, "-m", "serrate"), env=env)
        )

    def stop(self):
        self._stack.close()

    def put(self, name, files):
        put(self.models / name, files)

    def expect(self, name, item, version, score):
        """Waits until every worker gives that score, with one revision, and returns the revision."""

        def found():
            (first, *others) = answers(self.server, name, item)
            return not others and first[::2] == (version, score) and first[1]

        return self.server.wait_for(found, 60)

    def problem(self, name, words):
        def found():
            problems = self.server.client.get("/models").json()["problems"]
            return [each for each in problems if each["name"] == name and words in each["error"]]

        return self.server.wait_for(found, 60)[0]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    site.start()
    yield site
    site.stop()


def test_a_retrained_model_takes_its_own_deltas_in_order_and_none_of_yesterdays(site):
    site.put("retrained", {"deltas/step-900": delta({5: 900}), "model.pt2": archive()})
    first = site.expect("retrained", 5, "1", 900)
    site.put("retrained", {"deltas/step-1000": delta({5: 1000})})
    assert site.expect("retrained", 5, "1", 1000) != first
    assert "has applied the delta step-1000" in site.server.output
    site.put("retrained", {"model.pt2": archive(2.0)})
    site.expect("retrained", 5, "1", 10)
    site.problem("retrained", "step-900 is left out")
    site.put("retrained", {"deltas/step-2000": delta({6: 7}, 2.0)})
    revision = site.expect("retrained", 6, "1", 7)
    assert site.server.client.get("/models/retrained").json()["revision"] == revision


def test_an_archive_waits_for_its_rules_and_its_items(site):
    files = {"model.pt2": archive(), "model.toml": ITEMS, "items.parquet": items(item=[5], tags=[[1]])}
    site.put("late/.1", files)
    (site.models / "late/.1").rename(site.models / "late/1")
    first = site.expect("late", 5, "1", 1005)
    for name, words in (("model.pt2", "lacks the stored items"), ("model.toml", "items.parquet: there is no such")):
        site.put("late/2", {name: files[name]})
        assert site.problem("late", words)["version"] == "2"
        assert site.expect("late", 5, "1", 1005) == first
    site.put("late/2", files)
    assert site.expect("late", 5, "2", 1005) == first  # it has the same content


def test_a_pin_takes_effect_while_another_version_hangs_whose_process_then_ends(site, tmp_path):
    def preparing():
        children = psutil.Process(site.server.process.pid).children()
        return [each for each in children if each.as_dict(["name"])["name"] == "preparing"]

    site.put("hung", {"1/model.pt2": archive(), "2/model.pt2": archive(2.0)})
    site.expect("hung", 5, "2", 10)
    idle = preparing()
    for each in idle:
        each.kill()
    model = exports.Model(lambda m, item: torch.ops.serrate_tests.fault(item.float(), "hang"))
    site.put("hung", {"3/model.pt2": exports.save(tmp_path / "model.pt2", model, {"item": torch.arange(3)})})
    (stalled,) = site.server.wait_for(lambda: [each for each in preparing() if each not in idle])
    site.put("hung", {"versions.toml": "pin = 1"})
    site.expect("hung", 5, "1", 5)
    site.server.wait_for(lambda: not stalled.is_running())


def test_a_version_that_kills_its_worker_is_set_aside_and_the_other_worker_serves_throughout(site, tmp_path):
    site.put("deadly", {"1/model.pt2": archive()})
    site.expect("deadly", 5, "1", 5)
    before = site.server.children()
    model = exports.Model(lambda m, item: torch.ops.serrate_tests.fault(item.float(), "crash a worker"))
    site.put("deadly", {"2/model.pt2": exports.save(tmp_path / "model.pt2", model, {"item": torch.arange(3)})})
    # A worker takes its connections with it, so nothing is asked until it has died for the last time.
    site.server.wait_for(lambda: site.server.output.count("worker-0 ended") >= 2)
    assert "killed by SIGSEGV" in site.problem("deadly", "set aside")["error"]
    site.expect("deadly", 5, "1", 5)
    assert site.server.children()["worker-1"] == before["worker-1"]
    assert site.server.output.count("worker-0 ended") == 2
    shutil.rmtree(site.models / "deadly/2")


def dangle(path):
    path.rename(path.with_name(f".{path.name}"))
    path.symlink_to("nowhere")


def test_broken_files_change_nothing_for_a_restarted_worker_or_a_restarted_server(site):
    files = {"1/model.pt2": archive(), "1/model.toml": VOCABULARY, "1/ids.txt": "30\n20\n10\n"}
    files |= {f"1/deltas/{number}": delta({2: 1000 * number}) for number in (1, 2, 3)}
    damage = {
        "cut-delta": lambda folder: os.truncate(folder / "1/deltas/1", 40),
        "cut-archive": lambda folder: os.truncate(folder / "1/model.pt2", 4000),
        "empty-rules": lambda folder: os.truncate(folder / "1/model.toml", 0),
        "no-rules": lambda folder: (folder / "1/model.toml").unlink(),
        "typo": lambda folder: put(folder, {"versions.toml": 'pin = "1', "2/model.pt2": archive(2.0)}),
        "dangling-deltas": lambda folder: dangle(folder / "1/deltas"),
        "dangling-version": lambda folder: dangle(folder / "1"),
        "dangling-model": dangle,
    }

    def assert_unchanged():
        for name in damage:
            site.problem(name, "")
            assert answers(site.server, name, 10) == {("1", revision, 3000)}, name

    for name in damage:
        site.put(name, files)
    (revision,) = {site.expect(name, 10, "1", 3000) for name in damage}
    for name, harm in damage.items():
        harm(site.models / name)
    assert_unchanged()

    site.models.rename(site.models.with_name("away"))
    site.models.mkdir()  # as a mount that is lost
    site.problem("", "holds no model")
    restart_a_worker(site.server)
    assert answers(site.server, "typo", 10) == {("1", revision, 3000)}
    site.start()
    assert answers(site.server, "typo", 10) == {("1", revision, 3000)}

    site.models.with_name("away").replace(site.models)
    site.start()
    assert_unchanged()


def test_a_cache_that_is_cleared_is_built_again_for_deltas_and_for_a_restarted_worker(tmp_path):
    site = Site(tmp_path)
    site.put("second", {"1/model.pt2": archive(2.0)})
    site.start()
    try:
        shutil.rmtree(tmp_path / "cache")
        restart_a_worker(site.server)
        site.put("first", {"1/deltas/1": delta({2: 1000})})
        site.expect("first", 2, "1", 1000)
        assert "ended with status 1" not in site.server.output
    finally:
        site.stop()
