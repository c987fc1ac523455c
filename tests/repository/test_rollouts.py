"""Rules and vocabularies that change under a real server with two workers."""

import shutil

import httpx
import pytest
import torch

import serrate
from tests import exports
from tests.repository.ramps import restart_a_worker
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
    server.wait_for(lambda: server.output.count("'ads' can't serve as told") == 1)
    restart_a_worker(server)
    assert (scores(server, "lone", "a"), scores(server, "ads", "a")) == ({30}, {10})
    assert server.metric("serrate_process_restarts_total") == 1
    (server.models / "ads/versions.toml").unlink()


def test_a_folder_that_is_ignored_for_its_name_is_logged_once(server):
    for name in ("20261225-1500-ab12cd", "latest"):  # by the second, many checks have seen the first
        shutil.copytree(server.models / "ads/1", server.models / "ads" / name)
        server.wait_for(lambda name=name: f"{name} is ignored" in server.output)
    assert server.output.count("ab12cd is ignored") == 1
