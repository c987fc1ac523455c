"""Rules and vocabularies that change under a real server with two workers."""

import asyncio
import shutil
import signal
from types import SimpleNamespace

import httpx
import pytest
import torch

import serrate
from serrate.errors import LoadError
from serrate.serving.repository import Folder, Version
from serrate.serving.versions import Served, Versions
from tests import exports
from tests.servers import serving

pytestmark = pytest.mark.slow

WORDS = '[features.word]\nvocabulary = "words.txt"\n'
TABLE = torch.nn.Embedding.from_pretrained(torch.tensor([[10.0], [20.0], [30.0]]))


def export(path, folder, forward, example, rules):
    (folder / "rules.toml").write_text(rules)
    (folder / "words.txt").write_text("a\nb\nc\n")
    return serrate.export(exports.Model(forward, table=TABLE), example, path, features=folder / "rules.toml")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Of `ads`, which has its rules in the archive, and of `lone`, where a file beside it wins."""
    training, models = tmp_path_factory.mktemp("training"), tmp_path_factory.mktemp("models")
    example = {"word": torch.tensor([0, 1])}
    first = export(models / "ads/1/model.pt2", training, lambda m, word: m.table(word)[:, 0], example, WORDS)
    shutil.copy2(first, models / "lone.pt2")
    (models / "lone.toml").write_text(WORDS)
    (models / "words.txt").write_text("b\na\nc\n")
    with serving(models, "--workers", 2, "--device", "cpu", "--poll-seconds", 0.05) as server:
        server.models = models
        yield server


def ask(server, name, **row):
    """On a new connection, so the workers answer in turn."""
    return httpx.post(f"{server.url}/models/{name}/predict", json={"instances": [row]}, timeout=60, trust_env=False)


def scores(server, name, word):
    return {ask(server, name, word=word).json()["outputs"]["output"][0] for _ in range(4)}


def test_stored_rules_serve_unless_a_file_wins_and_the_summary_says_which(server):
    assert (scores(server, "ads", "a"), scores(server, "lone", "a")) == ({10}, {20})
    assert "rules    stored in the archive" in server.output
    assert "lone.toml, in place of the different ones stored" in server.output


def test_all_workers_follow_a_vocabulary_and_a_restarted_one_serves_the_last_good_files(server):
    (server.models / "words.txt").write_text("c\nb\na\n")
    server.wait_for(lambda: scores(server, "lone", "a") == {30})
    (server.models / "words.txt").write_text("a\na\n")
    (server.models / "lone.pt2").write_text("cut short")
    (server.models / "ads/versions.toml").write_text("pin = ")
    server.wait_for(lambda: server.output.count("'ads' can't serve as told") == 2)
    next(iter(server.children().values())).send_signal(signal.SIGKILL)
    server.wait_for(lambda: server.output.count("'ads' can't serve as told") == 3)
    assert (scores(server, "lone", "a"), scores(server, "ads", "a")) == ({30}, {10})
    assert server.metric("serrate_process_restarts_total") == 1
    (server.models / "ads/versions.toml").unlink()


def test_a_folder_that_is_ignored_for_its_name_is_logged_once(server):
    for name in ("20261225-1500-ab12cd", "latest"):  # by the second, many checks have seen the first
        shutil.copytree(server.models / "ads/1", server.models / "ads" / name)
        server.wait_for(lambda name=name: f"{name} is ignored" in server.output)
    assert server.output.count("ab12cd is ignored") == 1


def test_a_worker_that_missed_a_good_edit_takes_it_from_another():
    def model(read_at):
        return SimpleNamespace(info=SimpleNamespace(contents=SimpleNamespace(read_at=read_at)), updates=None)

    async def load(_name, _version, found):
        if found.stamp == "bad":
            raise LoadError("bad")
        return model(read_at=1)

    async def reopen(served):
        return model(served.contents.read_at)

    async def follow(stamp, *elsewhere):
        versions.elsewhere = {each.version: each for each in elsewhere}
        await versions.follow(*[Folder({"1": Version("model.pt2", stamp)})] * 2)
        return versions.loaded["1"].stamp, len(versions.problems)

    versions = Versions("ads", load, reopen)
    older, newer = (Served("ads", "1", 1, f"edit {at}", SimpleNamespace(read_at=at), None) for at in (0, 2))
    assert asyncio.run(follow("first")) == ("first", 0)
    assert asyncio.run(follow("bad")) == asyncio.run(follow("bad", older)) == ("first", 1)
    assert asyncio.run(follow("bad", newer)) == ("edit 2", 1)
