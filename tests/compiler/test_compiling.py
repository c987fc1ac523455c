import hashlib
import subprocess
import time

import pytest
import torch
from torch import nn

from serrate.compiler.inductor import Compilation
from serrate.engine.backends.inductor import InductorBackend
from serrate.errors import LoadError
from serrate.graph import private
from tests.exports import Model, assert_close, flat, load, save, score, starts
from tests.servers import SERRATE, serving

pytestmark = pytest.mark.slow

FROM_ONE_ROW = ("for all batches", "for batches of 1")


def trained(seed, width=4):
    """Many small steps, at which compiled code is sure to be quicker."""
    torch.manual_seed(seed)

    def forward(m, x, f_values, f_offsets):
        hidden = m.head(m.bag(f_values, f_offsets)).relu() + x
        for _ in range(40):
            hidden = hidden.sin() + x
        return hidden

    return Model(forward, bag=nn.EmbeddingBag(10, width), head=nn.Linear(width, 2))


def batch(rows):
    lists, x = [[row % 10, 3] for row in range(rows)], torch.linspace(0, 1, 2 * rows).view(rows, 2)
    return {"inputs": {"x": x.tolist(), "f": lists}}, {"x": x, "f_values": flat(lists), "f_offsets": starts(lists)}


def prepared(folder, seed, width=4, **settings):
    path = save(folder / f"{seed}-{width}.pt2", trained(seed, width), batch(5)[1])
    return path, load(path, threads=1, cache_dir=folder, **settings)


@pytest.fixture(autouse=True)
def _keep_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def fake_compiler(monkeypatch):
    """It fills the cache with files that pass their checksums, but are not libraries."""

    def build(backend, stage):
        (path := backend.path_of(stage)).parent.mkdir(exist_ok=True)
        path.write_bytes(b"no library")
        path.with_suffix(".sha256").write_text(hashlib.sha256(b"no library").hexdigest())

    monkeypatch.setattr(InductorBackend, "build", build)


def test_the_cache_goes_by_the_graph_and_not_by_the_weights(tmp_path, fake_compiler):
    first, retrained, wider = (prepared(tmp_path, *each)[1].opened for each in [(0,), (1,), (0, 8)])
    first.compile()
    assert (set(retrained.compilable()), set(wider.compilable())) == ({True}, {False})
    next(tmp_path.glob("compiled/*.so")).write_bytes(b"damaged")
    assert first.compilable().count(False) == 1


def test_without_a_compiler_the_model_runs_as_before(tmp_path, monkeypatch):
    loaded, reports = prepared(tmp_path, 0)[1], []
    monkeypatch.setenv("CXX", "no-such-compiler")
    Compilation(*loaded).start(reports.append)
    assert [report.unused["inductor"].partition(" (")[0] for report in reports] == ["there is no C++ compiler"]


@pytest.mark.parametrize("wrong_scores", [False, True])
def test_with_broken_code_the_model_runs_as_before(tmp_path, monkeypatch, fake_compiler, wrong_scores):
    loaded = prepared(tmp_path, 0)[1]
    loaded.opened.compile()
    if wrong_scores:
        monkeypatch.setattr(private, "load_compiled", lambda *_: lambda inputs: [torch.zeros(len(inputs[-1]), 2)])
    loaded.engine.plan = loaded.opened.tuned(compiled=True)
    assert loaded.report.unused["inductor"].startswith("it gave other scores" if wrong_scores else "RuntimeError")
    assert_close(score(loaded, batch(3)[0])[0]["output"], trained(0)(**batch(3)[1]))


def test_a_failed_compile_says_why(tmp_path, monkeypatch):
    loaded = prepared(tmp_path, 0)[1]
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(LoadError, match=r"compiling failed: \w+"):
        Compilation(*loaded).finish()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_server_compiles_while_it_serves_and_a_retrained_model_reuses_the_code_with_its_own_scores(tmp_path, device):
    path = save(tmp_path / "first.pt2", trained(0), batch(5)[1])
    flags = ["--cache-dir", str(tmp_path), "--threads", "1", "--device", device]
    stage = "inductor" if device == "cpu" else "inductor in a CUDA graph"
    with serving(path, "--compile", "--layout", "split", *flags) as server:

        def compiled():
            assert_close(server.predict(batch(1)[0])["output"], trained(0)(**batch(1)[1]))
            time.sleep(1)
            engine = server.client.get("/models").json()["models"][0]["engine"]
            return engine["unused"].get("inductor") != "compiling" and engine

        assert stage in server.wait_for(compiled, seconds=900)["routes"][0]["stages"]
        assert compiled()

    def libraries():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("compiled/*.so")}

    built = libraries()
    retrained, loaded = prepared(tmp_path, 1, device=device, backend="inductor")
    done = subprocess.run([*SERRATE, "compile", retrained, *flags], capture_output=True, text=True, check=True)
    assert done.stdout.partition("Compiled: ")[2].startswith(FROM_ONE_ROW)
    assert libraries() == built != {}
    assert all(stage in route.stages for route in loaded.report.routes)
    for rows in (1, 2, 7, 300):
        assert_close(score(loaded, batch(rows)[0])[0]["output"], trained(1)(**batch(rows)[1]), 1e-4)
