"""Each script in models/, from training to a server."""

import importlib
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.docs.pages import blocks
from tests.servers import serving
from tests.shared import shared

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine, torch's threads spend most of their time waiting for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a script's `main`, and gives its model, held-out inputs and figure, and the archive that it names."""

    def run(name, *arguments, output="my model.pt2"):
        script, trained = importlib.import_module(f"models.{name}"), []
        train = script.train
        monkeypatch.setattr(script, "train", lambda *given: trained.extend(train(*given)) or trained)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "-o", str(tmp_path / output)])
        script.main()
        printed = capsys.readouterr().out
        (archive,) = shlex.split(printed.partition("serrate serve")[2])
        return *trained, float(re.search(r"Held-out .*: (\S+)", printed)[1]), archive

    return run


def columns(kjt):
    return {
        key: {"values": lists.values().tolist(), "lengths": lists.lengths().tolist()}
        for key, lists in kjt.to_dict().items()
    }


def assert_served(archive, inputs, expected):
    with serving(archive) as server:
        found = server.predict({"inputs": inputs})
    assert found.keys() == expected.keys()
    for name, scores in expected.items():
        np.testing.assert_allclose(found[name], scores.detach(), rtol=1e-4, atol=1e-4)


def test_the_dlrm_learns_and_is_served_with_its_eager_scores(run):
    model, (numbers, ids), accuracy, archive = run("dlrm")
    assert accuracy > 0.7
    assert_served(archive, columns(ids) | {"dense_features": numbers.tolist()}, {"output": model(numbers, ids)})


def test_the_two_towers_learn_and_are_served_with_their_eager_scores(run):
    model, (values, starts, item), recall, archive = run("two_tower")
    assert recall > 0.7
    bought = [bag.tolist() for bag in torch.tensor_split(values, starts[1:])]
    assert_served(archive, {"bought": bought, "item": item.tolist()}, model(values, starts, item))


def test_the_movielens_model_learns_and_is_served_with_its_eager_scores(run):
    model, ids, auc, archive = run("movielens", shared("data", "movielens"))
    assert auc > 0.72
    assert_served(archive, columns(ids), model(ids))


def test_the_movielens_script_says_which_folder_it_wants(run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("movielens", tmp_path)
    assert f"no ratings.csv in {tmp_path}" in capsys.readouterr().err


def test_raw_criteo_rows_are_served_from_one_archive_with_their_offline_scores(run, tmp_path):
    model, (rows, inputs), auc, archive = run("criteo")
    assert auc > 0.7
    assert [path.name for path in tmp_path.iterdir()] == ["my model.pt2"]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    assert None in columns["I1"]
    assert None in columns["C1"]
    assert_served(archive, columns, model(inputs))


def test_the_criteo_script_reads_a_users_own_file(run, tmp_path):
    lines = importlib.import_module("models.criteo").made_up_lines(5000)
    (tmp_path / "day_0").write_text("".join(f"{line}\r\n" for line in lines))
    _, (rows, _), auc, _ = run("criteo", tmp_path / "day_0")
    assert (len(rows), auc > 0.6) == (500, True)


def test_the_feed_of_the_movielens_guide_has_the_eager_models_top_20_for_every_user(run, tmp_path):
    def assert_best(found, scores, count):
        """Films may swap places only where their scores are within rounding of each other."""
        assert len(set(found)) == len(found)
        np.testing.assert_allclose([scores[movie] for movie in found], sorted(scores.values())[::-1][:count], atol=2e-5)

    folder, (sequences, ratings) = (
        shared("data", "movielens"),
        map(importlib.import_module, ("models.retrieval", "models.movielens")),
    )
    sasrec, (histories, films), recall, _ = run("retrieval", folder, output="films/retrieval/1/model.pt2")
    ranker, *_ = run("movielens", folder, output="films/ranker/1/model.pt2")
    assert (recall > 0.1, len(histories) > 500) == (True, True)
    (tmp_path / "ml-latest-small").symlink_to(folder)
    write_files = next(text for language, text in blocks("ranking") if language == "python")
    subprocess.run([sys.executable, "-c", write_files], cwd=tmp_path, check=True)
    with serving(tmp_path / "films", command=(sys.executable, "-m", "serrate")) as server, torch.no_grad():
        for history, scores in zip(histories, sasrec(sequences.padded(histories, films))[:, 1:].tolist(), strict=True):
            liked, seen = history[::-1][: ratings.HISTORY], set(history)
            asked = {"filter": {"genres": ["Comedy", "Drama"], "year": {"min": 1990}}, "exclude": history}
            passing = {
                film["history"]: score
                for film, score in zip(films, scores, strict=True)
                if {"Comedy", "Drama"} & {*film["genres"]}
                and (film["year"] or 0) >= 1990
                and film["history"] not in seen
            }
            body = {"shared": {"history": history}, "items": "all", "top_k": 200} | asked
            assert_best(
                found := server.client.post("/models/retrieval/predict", json=body).json()["items"], passing, 200
            )
            ids, _ = ratings.batch_of([ratings.Rating(liked, [], [movie], True) for movie in found])
            likes = dict(zip(found, ranker(ids)["like"].tolist(), strict=True))
            body = {"shared": {"history": history, "liked": liked}, "top_k": 20} | asked
            answer = server.client.post("/models/home/predict", json=body).json()
            assert_best(answer["items"], likes, 20)
            np.testing.assert_allclose(
                answer["outputs"]["like"], [likes[movie] for movie in answer["items"]], atol=1e-5
            )
