"""Recording and replaying, through real servers."""

import gc
import importlib
import json
import shutil
import subprocess
import sys

import httpx
import msgspec
import pytest
from typer.testing import CliRunner

from serrate.cli.main import DEMO, app
from serrate.core.profile import Profile, RequestKind, Sparse, add_to_file, read_profile
from serrate.errors import ConfigError
from tests.programs import program
from tests.servers import SERRATE, serving
from tests.shared import shared

pytestmark = pytest.mark.slow


def replay(*arguments):
    return CliRunner().invoke(app, ["replay", "--seconds", "0.3", *map(str, arguments)], catch_exceptions=False)


def results(*arguments):
    return json.loads(replay(*arguments, "--json").stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("replay")


@pytest.fixture(scope="module")
def server(folder):
    """It has TLS, a key, and two models: one with a profile of a larger table, and one with a damaged profile."""
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *request.split()], cwd=folder, check=True, capture_output=True)
    (models := folder / "models").mkdir()
    for name in ("shrunk", "damaged"):
        shutil.copy(DEMO, models / f"{name}.pt2")
    history = {"history": Sparse(3, 10**9, lengths={20: 5})}
    add_to_file(
        models / "shrunk.profile.json",
        Profile(1, 0, 1, 1, 61, 1220, 5, [RequestKind(("history",), {3: 61})], history, {}),
    )
    (models / "damaged.profile.json").write_text('{"format": 1, "fir')
    flags = ["--tls-cert", folder / "cert", "--tls-key", folder / "key", "--api-key", "secret", "--feature-metrics"]
    with (
        serving(models, *flags) as server,
        httpx.Client(
            base_url=server.url, verify=False, trust_env=False, headers={"X-API-Key": "secret"}
        ) as server.client,
    ):
        yield server


@pytest.fixture
def access(server, folder):
    return server.url, "--ca-file", folder / "cert", "--api-key", "secret", "--model", "shrunk"


def test_a_profile_beside_a_model_warns_and_never_stops_it(server):
    pages = {
        page["name"]: " ".join(page["engine"]["warnings"]) for page in server.client.get("/models").json()["models"]
    }
    assert "ids 3 to 1000000000 for feature 'history'" in pages["shrunk"]
    assert "damaged.profile.json is not a traffic profile" in pages["damaged"]
    assert "can't use the traffic profile" not in server.output


def test_the_signature_alone_is_enough_and_torch_is_never_imported(server, access):
    before = server.metric("serrate_requests_total", status="200")
    command = [SERRATE[0], "-X", "importtime", *SERRATE[1:], "replay", *access, "--seconds", "0.3", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    found = json.loads(done.stdout)
    assert found["sent"] == found["scored"] == server.metric("serrate_requests_total", status="200") - before > 10
    assert list(found["stages_ms"]) == ["decode", "queue", "collate", "run", "encode"]
    modules = {line.split()[-1] for line in done.stderr.splitlines()}
    assert ("numpy" in modules, "torch" in modules) == (True, False)


def test_a_profile_gives_the_rate_and_its_ids_are_kept_within_the_tables(access, folder):
    done = replay(*access, "--profile", folder / "models/shrunk.profile.json", "--packed", "--json")
    found = json.loads(done.stdout)
    assert (found["rate"], found["errors"], found["scored"] > 5) == (60, {}, True)
    assert "only those are sent" in done.stderr


def test_a_file_is_sent_as_it_is_and_its_features_show_in_the_metrics(server, access, tmp_path):
    row = server.client.get("/models/damaged/example").json()["instances"][0]
    lines = [row | {"history": [7, 8, 9]}, {"instances": [row | {"history": []}]}, row | {"history": [-1]}]
    (file := tmp_path / "rows.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    text = replay(*access, "--model", "damaged", "--file", file, "--plot", tmp_path / "run.png").stdout
    assert "id_out_of_range: id -1 is outside feature 'history'" in text
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")

    def history(name):
        return server.metric(f"serrate_feature_{name}", model="damaged", feature="history")

    server.wait_for(lambda: history("empty_lists_total") and history("ids_total"))
    assert (history("smallest"), history("largest")) == (7, 9)


def test_a_search_fails_where_no_rate_holds_or_the_requests_are_wrong(access, tmp_path):
    search = *access, "--find-capacity", "--seconds", 0.05, "--rate", 2
    with pytest.raises(ConfigError, match="even 1 request a second"):
        replay(*search, "--p99-ms", 0.001, "--plot", tmp_path / "search.svg")
    assert "No rate held" in (tmp_path / "search.svg").read_text()
    (file := tmp_path / "rows.jsonl").write_text('{"histroy": [1]}')
    with pytest.raises(ConfigError, match="whatever the rate, with unknown_feature"):
        replay(*search, "--file", file)


def test_a_run_that_ends_amid_handshakes_leaves_no_socket_open(access):
    """An unclosed one warns as it is collected, and warnings are errors."""
    for _ in range(40):
        assert results(*access, "--rate", 4000, "--seconds", 0.03)["scored"]
    gc.collect()


def test_a_search_reports_the_highest_rate_that_held(access):
    found = results(*access, "--find-capacity", "--p99-ms", 300, "--rate", 200, "--rows", 50, "--packed")
    assert found["capacity"] == max(run["rate"] for run in found["runs"] if run["holds"])
    assert any(found["capacity"] < run["rate"] <= 1.05 * found["capacity"] for run in found["runs"])


def test_each_mistake_says_what_to_do(access, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    (tmp_path / "rows.jsonl").write_text('{"history": [1]}\n{"history": [1,')
    add_to_file(tmp_path / "other.json", Profile(1, 0, 0, 0, 1, 0, 1, [], {"colour": Sparse()}, {}))
    for arguments, advice in [
        (access[:1], "--ca-file"),
        (access[:3], "--api-key"),
        (access[:5], "damaged, shrunk; choose one with --model"),
        ((*access, "--model", "nope"), "no model 'nope'"),
        ((*access, "--rate", "nan"), "--rate must be above 0"),
        ((*access, "--file", tmp_path / "rows.jsonl"), "line 2: the line is not valid JSON"),
        ((*access, "--profile", tmp_path / "other.json"), "another model's"),
        ((*access, "--plot", tmp_path / "run.png"), r"pip install '\.\[plot\]'"),
    ]:
        with pytest.raises(ConfigError, match=advice):
            replay(*arguments)


def test_a_folder_that_cannot_hold_profiles_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    command = [*SERRATE, "serve", "--demo", "--port", "0", "--profile-dir", tmp_path / "file/profiles"]
    assert "choose another --profile-dir" in subprocess.run(command, capture_output=True, text=True, timeout=60).stderr


def test_one_profile_covers_workers_versions_and_restarts_and_reloads_nothing(tmp_path):
    (first := tmp_path / "ads/1").mkdir(parents=True)
    shutil.copy(DEMO, first)
    flags, path = ["--profile-dir", first, "--workers", 2, "--poll-seconds", 0.1], first / "ads.profile.json"
    with serving(tmp_path, *flags) as server:
        sent = results(server.url)["scored"]
        server.wait_for(lambda: path.exists() and read_profile(path).requests == sent)
        sent += results(server.url)["scored"]
        shutil.copytree(first, tmp_path / "ads/.2").rename(tmp_path / "ads/2")
        server.wait_for(lambda: server.output.count("now serves version 2") == 1)
        sent += results(server.url)["scored"]
        assert "now serves version 1" not in server.output
    assert read_profile(path).requests == sent
    with serving(tmp_path, *flags, "--layout", "split") as server:
        sent += results(server.url)["scored"]
    assert read_profile(path).requests == sent


def test_every_shared_export_takes_what_its_signature_gives(tmp_path):
    for export in shared("exports").iterdir():
        (tmp_path / f"{export.name}.pt2").symlink_to(export / "model.pt2")
    with serving(tmp_path, "--profile-dir", tmp_path / ".profiles") as server:
        for name in (path.stem for path in tmp_path.glob("*.pt2")):
            for more in ([], ["--rows", 70, "--packed"]):
                found = results(server.url, "--model", name, "--rate", 50, "--seconds", 0.2, *more)
                assert (found["errors"], found["scored"] > 0) == ({}, True), name
    assert len(list(tmp_path.glob(".profiles/*.profile.json"))) == len(list(tmp_path.glob("*.pt2"))) > 5


@pytest.mark.parametrize("way", ["a request a user", "a request a rating"])
def test_movielens_traffic_replays_unrejected_with_as_many_ids(way, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(shared("conformance"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    users = list(importlib.import_module("movielens").held_out())
    if way == "a request a user":
        requests = [{"shared": user, "instances": movies} for user, movies, _ in users]
    else:
        requests = [{"instances": [user | movie]} for user, movies, _ in users for movie in movies]
    rows = [row for request in requests for row in (request.get("shared", {}), *request["instances"])]
    ids = sum(len(row.get(name, ())) for row in rows for name in ("liked", "disliked", "movie", "genres", "tags"))

    archive, path = shared("exports", "movielens", "model.pt2"), tmp_path / "movielens.profile.json"
    with serving(archive, "--profile-dir", tmp_path, "--target-ms", 100_000) as server:
        for request in requests:
            assert server.client.post("/predict", content=msgspec.json.encode(request)).status_code == 200
        server.wait_for(lambda: path.exists() and read_profile(path).requests == len(requests))
        original = path.rename(tmp_path / "original.json")
        found = results(server.url, "--profile", original, "--rate", 500, "--seconds", 6, "--timeout", 100)
    assert (found["errors"], found["scored"]) == ({}, found["sent"])
    assert read_profile(original).ids == ids
    assert original.stat().st_size < 10_000
    assert read_profile(path).ids / found["sent"] == pytest.approx(ids / len(requests), rel=0.1)
