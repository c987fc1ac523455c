import pytest

from serrate.graph.nodes import INPUT
from tests.exports import assert_close, load, score
from tests.shared import shared_export

FUSED = ["ir_dlrm", "ir_position_weighted", "ir_static_offsets", "ir_vbe", "ir_weighted_mean", "movielens"]
FUSED += ["plain_dlrm", "listwise"]
OTHERS = ["plain_sequence", "jagged_output", "torch_embedding_bag"]


@pytest.mark.parametrize("name", FUSED + OTHERS)
def test_the_signature_is_derived_from_the_archive_alone(name):
    path, truth = shared_export(name)
    signature = load(path, device="cpu").signature
    found = {f.name: (f.ids, f.weighted, f.kjt, f.max_length) for f in signature.sparse}
    found |= {f.name: (f.ids, list(f.shape), f.dtype) for f in signature.dense}
    assert found == {
        name: (f["ids"], f["weighted"], f["kjt"], f.get("max_length"))
        if f["kind"] == "sparse"
        else (f.get("ids"), f["shape"], f["dtype"])
        for name, f in truth["features"].items()
    }
    assert signature.shapes.rows_independent == truth["rows_independent"]
    assert signature.shapes.max_rows == truth.get("max_batch")


@pytest.mark.parametrize("name", FUSED)
def test_torchrec_exports_take_the_fused_path_and_lay_out_no_kjt(name):
    model = load(shared_export(name)[0], device="cpu")
    assert model.report.path == "fused"
    assert {node.meta[INPUT].part for node in model.opened.programs[0].graph.nodes if INPUT in node.meta} <= {"dense"}
    assert all(feature.pooled_once for feature in model.signature.sparse)


def test_the_native_back_end_takes_all_of_movielens():
    report = load(shared_export("movielens")[0], backend="native").report
    assert {route.stages for route in report.routes if not route.shared} == {("native lookup", "native")}
    assert not report.unused


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", FUSED + OTHERS)
def test_the_engine_gives_the_eager_scores(name, device):
    path, truth = shared_export(name)
    model = load(path, device=device, batch_rows=64)  # on a GPU each bucket is captured
    cases = [case for case in truth["cases"] if len(case["instances"]) <= truth.get("max_batch", 1000)]
    assert cases
    for case in cases:
        (found,) = score(model, {"instances": case["instances"]})
        for output, rows in case["outputs"].items():
            for found_row, row in zip(found[output], rows, strict=True):
                assert_close(found_row, row, truth["tolerance"])
