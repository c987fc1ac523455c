import asyncio
import gc
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import numpy as np
import pytest
import torch

import serrate
from serrate.core.settings import Settings
from serrate.errors import IdOutOfRange, ModelError, NotReady, TooLarge
from serrate.serving.local import LocalModel
from serrate.serving.model import ModelInfo
from tests import exports
from tests.servers import PYTHON
from tests.serving.batching.toy import REPORT, ToyEngine, toy_signature
from tests.shared import shared_export


def toy(before=lambda rows: None):
    signature = toy_signature()
    engine = ToyEngine(signature, before)
    return serrate.Predictor(LocalModel(ModelInfo("toy", "1", signature, REPORT), engine, Settings())), weakref.ref(
        engine
    )


@pytest.mark.parametrize("name", ["ir_static_offsets", "ir_weighted_mean", "jagged_output", "listwise"])
def test_threads_that_share_a_model_get_the_eager_scores(name):
    archive, spec = shared_export(name)
    cases = spec["cases"] * 5
    with serrate.load(archive, batch_rows=6) as model, ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda case: model.predict(instances=case["instances"]), cases))
    for case, answer in zip(cases, answers, strict=True):
        for output, expected in case["outputs"].items():
            assert isinstance(answer[output], list if name == "jagged_output" else np.ndarray)
            for found, row in zip(answer[output], expected, strict=True):
                exports.assert_close(found, row, spec["tolerance"])


def test_an_id_out_of_range_can_be_given_a_rule():
    archive, spec = shared_export("jagged_output")
    row, expected = spec["cases"][0]["instances"][0], spec["cases"][0]["outputs"]
    with serrate.load(archive, out_of_range="drop") as model:
        found = model.predict(instances=[row | {"candidates": [10**9, *row["candidates"]]}])
    for name, scores in expected.items():
        exports.assert_close(found[name][0], scores[0], spec["tolerance"])


def test_arrays_and_mappings_go_in_and_outputs_can_be_picked():
    model, _ = toy()
    inputs = MappingProxyType({"items": [np.array([1, 2]), []], "x": np.array([5.0, 7.0])})
    found = model.predict(inputs=inputs, shared={"history": np.array([3])}, outputs=["doubled", "score"])
    assert list(found) == ["doubled", "score"]
    assert found["score"].tolist() == [5009, 11]
    assert [row.tolist() for row in found["doubled"]] == [[2, 4], []]
    assert model.predict(inputs={}, shared={"x": 1}, rows=2, outputs=["score"]).keys() == {"score"}


def test_no_rows_give_empty_outputs():
    found = toy()[0].predict(instances=[])
    assert (found["score"].shape, found["doubled"]) == ((0,), [])


def test_it_works_inside_a_running_loop_and_starts_no_thread():
    async def cell():
        return model.predict(instances=[{"x": 3}])["score"].tolist()

    before = set(threading.enumerate())
    model, _ = toy()
    assert asyncio.run(cell()) == [3]
    assert set(threading.enumerate()) <= before


def test_errors_have_their_kind_and_place_and_the_model_goes_on():
    model, _ = toy(lambda rows: 1 / int(rows.dense[0][0]))
    with pytest.raises(IdOutOfRange) as caught:
        model.predict(instances=[{"x": 1}, {"x": 1, "items": [1, 100]}])
    assert caught.value.path == "instances[1].items[1]"
    with pytest.raises(ModelError, match="ZeroDivisionError"):
        model.predict(instances=[{"x": 0}])
    assert model.predict(instances=[{"x": 1}])["score"] == 1


def test_closing_or_dropping_a_model_frees_it():
    closed, engine = toy()
    with closed:
        assert engine() is not None
    assert engine() is None
    with pytest.raises(NotReady, match="closed"):
        closed.predict(instances=[{"x": 1}])
    engine = toy()[1]
    gc.collect()
    assert engine() is None


def test_loading_keeps_torchs_threads_and_seed_and_takes_settings(tmp_path):
    eager = exports.Model(lambda m, x: m.head(x), head=torch.nn.Linear(2, 1))
    archive, before = exports.save(tmp_path / "model.pt2", eager, {"x": torch.ones(3, 2)}), torch.get_num_threads()
    try:
        torch.set_num_threads(37)
        state = torch.get_rng_state()
        model = serrate.load(str(archive), max_rows=2)
        assert torch.get_num_threads() == 37
        assert torch.equal(torch.get_rng_state(), state)
        serrate.load(archive, threads=1)
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(before)
    exports.assert_close(model.predict(inputs={"x": np.ones((2, 2))})["output"], eager(torch.ones(2, 2)))
    with pytest.raises(TooLarge):
        model.predict(inputs={"x": np.ones((3, 2))})
    with pytest.raises(serrate.LoadError, match="missing"):
        serrate.load(tmp_path / "missing.pt2")
    with pytest.raises(serrate.ConfigError, match="no_such_module"):
        serrate.load(archive, imports=["no_such_module"])


def test_importing_serrate_imports_no_torch_and_every_public_name_exists():
    code = "import sys, serrate; serrate.load, serrate.ExportError; print('torch' in sys.modules)"
    assert subprocess.check_output([PYTHON, "-c", code], text=True).strip() == "False"
    assert [getattr(serrate, name).__name__ for name in serrate.__all__] == serrate.__all__
