"""Compiled code and tuning on a GPU. The tests share one cache, so each stage is compiled once."""

import sys

import pytest
import torch
from torch import nn

from serrate.compiler.fetching import Preparer
from serrate.compiler.inductor import Compilation
from serrate.engine import tuner
from serrate.engine.precision import TOLERANCES
from serrate.errors import LoadError
from serrate.graph import private
from tests.exports import Model, assert_close, load, save, score

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

BATCH_ROWS = 48
ON_A_GPU = {"device": "cuda", "import_": tuple({"tests.gpu.stand_in"} & sys.modules.keys()), "batch_rows": BATCH_ROWS}
GIVEN = {"x": torch.linspace(-9, 9, 5 * 128).sin().view(5, 128), "item": torch.arange(5)}
BODY = {"inputs": {name: tensor.tolist() for name, tensor in GIVEN.items()}}


def trained(folder, seed):
    """A model and its archive."""
    torch.manual_seed(seed)
    model = Model(
        lambda m, x, item: m.head(m.layer(x + m.table(item)).relu()).sigmoid(),
        table=nn.Embedding(9, 128),
        layer=nn.Linear(128, 128),
        head=nn.Linear(128, 1),
    )
    return model, save(folder / f"{seed}.pt2", model, GIVEN)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("compiled"), 0)


@pytest.fixture
def races(monkeypatch):
    """The rows of each batch that this process has timed routes on."""
    found, race = [], tuner.race

    def counted(timers, batches, clock):
        found.append(len(batches[0]))
        return race(timers, batches, clock)

    monkeypatch.setattr(tuner, "race", counted)
    return found


@pytest.mark.parametrize(("precision", "stage"), [("bf16", "inductor bf16"), ("fp16", "inductor fp16")])
def test_a_lower_precision_is_compiled_for_the_largest_batch(first, monkeypatch, precision, stage):
    def compile_ahead(exported, inputs, path, real=private.compile_ahead):
        examples.append(len(inputs[-1]))
        real(exported, inputs, path)

    (model, path), examples = first, []
    monkeypatch.setattr(private, "compile_ahead", compile_ahead)
    served = load(path, backend="inductor", precision=precision, **ON_A_GPU)
    assert {route.stages[1:] for route in served.report.routes} == {(f"{stage} in a CUDA graph",)}
    assert examples == [BATCH_ROWS]
    moved = (torch.tensor(score(served, BODY)[0]["output"]) - model(**GIVEN)).abs().max()
    assert 1e-6 < moved < TOLERANCES[precision]


def test_tf32_takes_the_wide_layers_and_compiled_code_the_rest(first):
    model, path = first
    served = load(path, backend="inductor", precision="tf32", **ON_A_GPU)
    assert served.report.routes[0].stages[-2:] == ("eager tf32 in a CUDA graph", "inductor in a CUDA graph")
    assert_close(score(served, BODY)[0]["output"], model(**GIVEN), TOLERANCES["tf32"])


def test_only_the_compiler_times_routes_and_a_retrained_model_needs_no_compiler(first, tmp_path, monkeypatch, races):
    def refuse(*_, **__):
        pytest.fail("a second process has opened the GPU")

    served = load(first[1], **ON_A_GPU)
    assert Compilation(*served).finish().fallbacks == {}
    model, path = trained(tmp_path, 1)
    retrained, reports = load(path, **ON_A_GPU), []
    monkeypatch.setattr(Preparer, "run", refuse)
    Compilation(*retrained).start(reports.append)
    assert [(report.routes, report.unused) for report in reports] == [(served.report.routes, served.report.unused)]
    assert_close(score(retrained, BODY)[0]["output"], model(**GIVEN), 1e-4)
    assert races == []


def test_compiled_code_that_is_wrong_only_on_extreme_rows_is_refused(first, monkeypatch):
    def load_compiled(path, device, real=private.load_compiled):
        run = real(path, device)
        return lambda inputs: [scores.clamp(max=0.999) for scores in run(inputs)]  # only they saturate it

    monkeypatch.setattr(private, "load_compiled", load_compiled)
    with pytest.raises(LoadError, match="extreme rows"):
        load(first[1], backend="inductor", **ON_A_GPU)


def test_choices_are_kept_for_the_gpus_model_and_the_placement(first, gpu, monkeypatch, races):
    def is_timed(**settings):
        races.clear()
        load(first[1], precision="bf16", **ON_A_GPU | settings)
        return races == [1, 6, 24, BATCH_ROWS]

    assert [is_timed(), is_timed(device="cuda:0"), is_timed(tables_on_host=True)] == [True, False, True]
    monkeypatch.setattr(torch.get_device_module(gpu), "get_device_name", lambda _: "another model")
    assert is_timed()
