"""Smaller tables, tables on the host, and CUDA graphs."""

import re

import pytest
import torch
from torch import nn

import serrate
from serrate.core.settings import TableDtype
from serrate.errors import LoadError
from tests.exports import Model, assert_close, flat, load, offsets, save, score, starts
from tests.servers import serving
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
        ("int4", "sum", 68 / 512, 5),
        ("int4", "mean", 68 / 512, 0.3),
        ("int4", "max", 1, 0),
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


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "levels"), [("int8", 255), ("int4", 15)])
def test_rows_that_a_format_can_hold_keep_their_scores_in_every_kind_of_lookup(tmp_path, dtype, levels):
    def forward(m, f_values, f_offsets, f_weights, user):
        bags = m.weighted(f_values, f_offsets, f_weights), m.mean(f_values, f_offsets)
        return torch.cat([*bags, m.users(user), m.odd(user)], 1)

    bags = {"weighted": nn.EmbeddingBag(100, 8, mode="sum"), "mean": nn.EmbeddingBag(100, 16)}
    model = Model(forward, **bags, users=nn.Embedding(4, 8), odd=nn.Embedding(4, 7))
    for table in model.parameters():
        steps = torch.randint(levels + 1, table.shape)
        steps[:, :2] = torch.tensor([0, levels])
        table.data = steps / 16 - 1
    arguments = ARGUMENTS | {"f_weights": torch.arange(24) / 8 - 1, "user": torch.tensor([3, 0, 1, 3])}
    served = load(save(tmp_path / "model.pt2", model, arguments), table_dtype=TableDtype(dtype))
    row_bytes = {"int8": (16, 24, 16, 15), "int4": (8, 12, 8, 28)}[dtype]  # int4 leaves an odd width exact
    assert served.report.weight_bytes == 100 * sum(row_bytes[:2]) + 4 * sum(row_bytes[2:])
    column = {"values": flat(LISTS).tolist(), "lengths": [3, 0, 1, 20], "weights": arguments["f_weights"].tolist()}
    assert_close(score(served, {"inputs": {"f": column, "user": [3, 0, 1, 3]}})[0]["output"], model(**arguments))


@pytest.mark.slow
def test_a_server_holds_its_tables_as_int4(tmp_path):
    model = bag_model("mean")
    with serving(save(tmp_path / "model.pt2", model, ARGUMENTS), "--table-dtype", "int4", "--no-compile") as server:
        found = server.predict({"inputs": {"f": LISTS}})["output"]
    packed = torch.ops.quantized.embedding_bag_4bit_prepack(model.bag.weight.data)
    model.bag.weight.data = torch.ops.quantized.embedding_bag_4bit_unpack(packed)
    assert_close(found, model(**ARGUMENTS))


def packed_bags(bits, rows, **options):
    prepack, bag = (
        getattr(torch.ops.quantized, f"embedding_bag_{bits}_{end}") for end in ("prepack", "rowwise_offsets")
    )
    table = prepack(torch.randn(rows, 8))
    return Model(lambda m, f_values, f_offsets: bag(m.table, f_values, f_offsets, **options), table=table)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "last"), [(0, True), (1, False)])
@pytest.mark.parametrize(("bits", "dtype"), [("byte", "int8"), ("4bit", "int4")])
def test_torchs_quantised_bags_are_lookups_with_a_range(tmp_path, bits, dtype, mode, last):
    model, arguments = packed_bags(bits, 100, mode=mode, include_last_offset=last), dict(ARGUMENTS)
    arguments["f_offsets"] = offsets(LISTS) if last else starts(LISTS)
    served = load(serrate.export(model, arguments, tmp_path / "model.pt2"))
    assert (served.report.path, served.report.tables[0].dtype, served.signature.sparse[0].ids) == ("fused", dtype, 100)
    assert_close(score(served, {"inputs": {"f": LISTS}})[0]["output"], model(**arguments))


def test_a_pruned_bag_takes_the_ids_of_its_mapping(tmp_path):
    mapping = (torch.arange(100) % 11 - 1).int()
    model = packed_bags("byte", 10, pruned_weights=True, compressed_indices_mapping=mapping)
    served = load(save(tmp_path / "model.pt2", model, ARGUMENTS))
    assert served.signature.sparse[0].ids == 100
    assert_close(score(served, {"inputs": {"f": LISTS}})[0]["output"], model(**ARGUMENTS))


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
