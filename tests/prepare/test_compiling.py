import subprocess
import time
from dataclasses import replace

import pytest
import torch
from serrate.engine.compiled import load_library
from serrate.loading import compiling
from serrate.loading.compiling import Compilation
from torch import nn

from serrate.config import Settings
from serrate.errors import LoadError
from tests.exports import Model, assert_close, flat, load, save, score, starts
from tests.server import SERRATE, serving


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


def prepared(folder, seed, width=4, device="cpu"):
    path = save(folder / f"{seed}-{width}.pt2", trained(seed, width), batch(5)[1])
    loaded = load(path, device=device, threads=1)
    return path, loaded, Compilation(path, loaded, Settings(cache_dir=folder))


@pytest.fixture(autouse=True)
def _keep_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_the_cache_goes_by_the_graph_and_not_by_the_weights(tmp_path):
    first, retrained, wider = (prepared(tmp_path, *each)[2].path for each in [(0,), (1,), (0, 8)])
    assert first == retrained != wider


def test_without_a_compiler_or_with_broken_code_the_model_runs_as_before(tmp_path, monkeypatch):
    _, loaded, compilation = prepared(tmp_path, 0)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert compilation.start(pytest.fail).startswith("no: there is no C++ compiler")
    compilation.path.parent.mkdir()
    compilation.path.write_text("not a library")
    assert compilation.start(pytest.fail).startswith("no: ")
    monkeypatch.setattr(compiling, "load_library", lambda *_: lambda *inputs: [torch.zeros_like(inputs[-1])])
    assert compilation.start(pytest.fail) == "no: the compiled graph gave other scores"
    assert_close(score(loaded, batch(3)[0])[0]["output"], trained(0)(**batch(3)[1]))


@pytest.mark.slow
def test_a_failed_compile_says_why(tmp_path, monkeypatch):
    _, _loaded, compilation = prepared(tmp_path, 0)
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(LoadError, match=r"compiling failed: \w+"):
        compilation.build()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_server_compiles_while_it_serves_and_a_retrained_model_reuses_the_code_with_its_own_scores(tmp_path, device):
    path, _, compilation = prepared(tmp_path, 0, device=device)
    flags = ["--cache-dir", str(tmp_path), "--threads", "1", "--device", device]
    with serving(path, "--compile", "--layout", "split", *flags) as server:

        def compiled():
            assert_close(server.predict(batch(1)[0])["output"], trained(0)(**batch(1)[1]))
            time.sleep(1)
            state = server.client.get("/models").json()["models"][0]["engine"]["compiled"]
            return state != "compiling" and state

        assert server.wait_for(compiled, seconds=900).startswith("for batches of 1")
        assert compiled()

    built = compilation.path.stat().st_mtime_ns
    retrained, loaded, _ = prepared(tmp_path, 1, device=device)
    done = subprocess.run([*SERRATE, "compile", retrained, *flags], capture_output=True, text=True, check=True)
    assert "Compiled: for batches of 1" in done.stdout
    assert compilation.path.stat().st_mtime_ns == built
    engine = loaded.eager.using(load_library(compilation.path, loaded.eager.device))
    for rows in (1, 2, 7, 300):
        assert_close(
            score(replace(loaded, eager=engine), batch(rows)[0])[0]["output"], trained(1)(**batch(rows)[1]), 1e-4
        )
