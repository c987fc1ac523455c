"""Runs each page's commands and code in order, in a folder that holds what a reader would have.

Those that need Docker, a cluster, a bucket or an install are left to the tests of those parts.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from models import demo
from serrate.cli.main import DEMO
from tests.docs.pages import ROOT, blocks, commands
from tests.servers import serving
from tests.shared import shared

pytestmark = pytest.mark.slow

ELSEWHERE = re.compile(r"(docker|make|pip) |.*(s3://|--import )")
ROWS = [{"history": [13, 23, 53], "item": item, "price": 10.0} for item in (73, 78)]
ON_A_LOCAL_CLUSTER = """
import sys
from serrate.server.ray.cluster import connect
with connect("local"):
    exec(sys.argv[1])
"""


class Reader:
    def __init__(self, stack):
        self._stack, self.server, self.names, self.answers = stack, None, {}, []

    def serve(self, *arguments):
        self._stack.close()
        self.server = self._stack.enter_context(serving(*arguments, command=(sys.executable, "-m", "serrate")))

    def follow(self, page):
        for language, text in blocks(page):
            if language == "python" and "ray.data" in text:
                subprocess.run([sys.executable, "-c", ON_A_LOCAL_CLUSTER, text], check=True, timeout=600)
            elif language == "python":
                exec(self._here(text), self.names)
            elif language == "sh":
                for line in commands(text):
                    self._run(self._here(line))

    def _here(self, text):
        return text.replace("localhost:8000", f"127.0.0.1:{self.server.port}") if self.server else text

    def _run(self, line):
        if ELSEWHERE.match(line):
            return
        if line.startswith("serrate serve"):
            self.serve(*shlex.split(line.replace("--grpc-port 8001", "--grpc-port 0"))[2:])
            return
        line = re.sub("^python models/", f"{shlex.quote(sys.executable)} {shlex.quote(str(ROOT))}/models/", line)
        line = re.sub("^serrate", f"{shlex.quote(sys.executable)} -m serrate", line)
        done = subprocess.run(line, shell=True, capture_output=True, text=True, env=os.environ | {"no_proxy": "*"})
        assert done.returncode == 0, done.stderr
        if line.startswith("curl"):
            self.answers.append(json.loads(done.stdout))


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for place in ("model.pt2", "models/ranker/42/model.pt2", "shop/retrieval/3/model.pt2"):
        (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(DEMO, place)
    with ExitStack() as stack:
        yield Reader(stack)


@pytest.mark.parametrize("page", ["README", "getting-started"])
def test_a_newcomer_exports_serves_and_scores(reader, page):
    if page == "README":
        reader.serve("--demo-feed")  # as `make demo` does
    reader.names |= {"model": demo.ClickModel(), "example_inputs": demo.made_up_clicks(4)[0]}
    reader.follow(page)
    assert reader.answers
    assert all(answer["outputs"]["click"] for answer in reader.answers)


def test_the_walk_from_retrieval_to_ranking(reader, tmp_path):
    (tmp_path / "ml-latest-small").symlink_to(shared("data", "movielens"))
    reader.follow("ranking")
    assert [len(answer["items"]) for answer in reader.answers] == [20]
    retrieval = next(text for language, text in blocks("ranking") if language == "json" and '"all"' in text)
    assert len(reader.server.client.post("/models/retrieval/predict", content=retrieval).json()["items"]) == 100


def test_shipping_a_version_and_a_delta(reader):
    reader.serve("models", "--poll-seconds", 0.05)
    before = reader.server.predict({"instances": ROWS})["click"]
    reader.follow("embedding-updates")
    reader.server.wait_for(lambda: len(set(reader.server.predict({"instances": ROWS})["click"])) == 1)
    assert len(set(before)) == 2
    reader.follow("versions")
    reader.server.wait_for(lambda: reader.server.versions() == ({"43": 1}, {}))


def test_offline_scoring_gives_the_same_scores_every_way(reader, tmp_path):
    pq.write_table(pa.Table.from_pylist([row | {"request_id": at} for at, row in enumerate(ROWS)]), "day.parquet")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    reader.follow("offline")
    expected = pytest.approx(reader.server.predict({"instances": ROWS})["click"], abs=1e-5)
    for path in ("scores.parquet", "scores"):
        assert pq.read_table(path).sort_by("request_id")["click"].to_pylist() == expected
    lines = (tmp_path / "scores.jsonl").read_text().splitlines()
    assert [json.loads(line)["outputs"]["click"] for line in lines] == expected


def test_the_python_api_and_tritons_client(reader, capsys):
    reader.follow("python")
    assert reader.names["scores"]["click"].shape == (2,)
    reader.serve("--demo")
    reader.follow("open-inference")
    assert re.fullmatch(r"\[\S+ +\S+ *\]\n", capsys.readouterr().out)
    top_k = next(text for language, text in blocks("ranking") if language == "json")
    assert reader.server.client.post("/predict", content=top_k).json()["indices"][0] == 1
