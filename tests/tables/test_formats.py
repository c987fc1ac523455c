"""Smaller tables, tables on the host, and CUDA graphs."""

import re

import pytest
import torch
from torch import nn

from serrate.config import TableDtype
from serrate.engine.device import CPU, Staging
from serrate.errors import LoadError
from tests.exports import Model, assert_close, flat, load, save, score, starts
from tests.shared import shared_export

LISTS = [[1, 2, 99], [], [4], [5, 6] * 10]
ARGUMENTS = {"f_values": flat(LISTS), "f_offsets": starts(LISTS)}


def bag_model(mode):
    torch.manual_seed(0)
    return Model(lambda m, f_values, f_offsets: m.bag(f_values, f_offsets), bag=nn.EmbeddingBag(100, 128, mode=mode))


@pytest.mark.parametrize(
    ("dtype", "mode", "share", "tolerance"),
    [
        ("int8", "sum", 136 / 512, 0.3),
        ("int8", "mean", 136 / 512, 0.02),
        ("int8", "max", 1, 0),
        ("fp16", "mean", 0.5, 2e-3),
    ],
)
def test_smaller_tables_keep_scores_close_and_say_how_close(tmp_path, dtype, mode, share, tolerance):
    model = bag_model(mode)
    served = load(save(tmp_path / "model.pt2", model, ARGUMENTS), table_dtype=TableDtype(dtype))
    assert served.report.weight_bytes == share * model.bag.weight.nbytes
    assert_close(score(served, {"inputs": {"f": LISTS}})[0]["output"], model(**ARGUMENTS), tolerance)
    (warning,) = served.report.warnings
    most = tolerance * (5 if mode == "sum" else 1)  # it tries lists of 300 ids, whose errors add up
    assert 0 < float(re.search(r"by up to (\S+)", warning)[1]) < most if tolerance else "nothing" in warning


def test_a_value_that_float16_lacks_is_refused(tmp_path):
    model = bag_model("sum")
    model.bag.weight.data[7, 7] = 1e6
    with pytest.raises(LoadError, match="beyond float16's range"):
        load(save(tmp_path / "model.pt2", model, ARGUMENTS), table_dtype=TableDtype.FP16)


def test_a_weight_beyond_float16_still_gets_its_score(tmp_path):
    def forward(m, f_values, f_offsets, f_weights):
        return m.bag(f_values, f_offsets, f_weights)

    model = Model(forward, bag=nn.EmbeddingBag(100, 8, mode="sum"))
    arguments = ARGUMENTS | {"f_weights": torch.full((24,), 1e5)}
    served = load(save(tmp_path / "model.pt2", model, arguments), table_dtype=TableDtype.FP16)
    column = {"values": flat(LISTS).tolist(), "lengths": [len(row) for row in LISTS], "weights": [1e5] * 24}
    assert_close(score(served, {"inputs": {"f": column}})[0]["output"], model(**arguments), 1e-3)


def assert_scores_first_case(served, truth, tolerance=1e-4):
    case = truth["cases"][0]
    for name, found in score(served, {"instances": case["instances"]})[0].items():
        assert_close(found, case["outputs"][name], tolerance)


def test_weights_apply_to_int8_tables():
    path, truth = shared_export("ir_weighted_mean")
    assert_scores_first_case(load(path, table_dtype=TableDtype.INT8), truth, 0.02)


@pytest.mark.parametrize("tables_on_host", [False, True])
@pytest.mark.parametrize("name", ["ir_weighted_mean", "torch_embedding_bag"])
def test_the_way_to_a_device_gives_the_same_scores_when_that_device_is_the_cpu(name, tables_on_host):
    path, truth = shared_export(name)
    served = load(path, backend="eager", tables_on_host=tables_on_host)
    served.engine._staging = Staging(CPU)
    assert_scores_first_case(served, truth)


@pytest.mark.gpu
@pytest.mark.parametrize("option", [{"tables_on_host": True}, {"cuda_graphs": True}, {"table_dtype": TableDtype.INT8}])
def test_each_option_works_on_a_gpu(tmp_path, option):
    model = bag_model("mean")
    served = load(save(tmp_path / "model.pt2", model, ARGUMENTS), device="cuda", **option)
    assert_close(score(served, {"inputs": {"f": LISTS}})[0]["output"], model(**ARGUMENTS), 0.02)
