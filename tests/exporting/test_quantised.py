"""Models that TorchRec or fbgemm has quantised, against the eager quantised model."""

import os
import random
import subprocess

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen
from torch import nn
from torch.export import Dim, ShapesCollection
from torch.utils import _pytree as pytree
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.inference.modules import quantize_embeddings, quantize_inference_model, set_pruning_data
from torchrec.models.dlrm import DLRM
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.quant import embedding_modules as quantised

import serrate
from serrate.errors import IdOutOfRange, LoadError
from serrate.exporting import ExportError
from tests.exports import Model, assert_close, load, score
from tests.servers import PYTHON, serving

pytestmark = pytest.mark.filterwarnings("ignore:torch.ao.quantization is deprecated", "ignore:No complete tensor")

INT8, INT4, INT2 = torch.qint8, torch.quint4x2, torch.quint2x4
IDS = {"seen": 1000, "place": 30, "item": 1000, "tags": 7, "city": 11, "shop": 13, "day": 5}
LONGEST = 5
MEAN = {"pooling": PoolingType.MEAN}
MIXED = {"products": INT4, "places": INT8, "tags": torch.float16, "cities": torch.float32, "shops": INT2, "days": INT4}


def draw(rows, longest=LONGEST):
    """The first list of each feature starts with its table's last row."""
    rng = random.Random(rows)
    lists = {key: [rng.choices(range(IDS[key]), k=rng.randint(0, longest)) for _ in range(rows)] for key in IDS}
    return {key: [[IDS[key] - 1, *own[0][1:]][:longest], *own[1:]] for key, own in lists.items()}


def kjt(lists, weighted=False, dtype=torch.int64):
    values = torch.tensor([value for own in lists.values() for bag in own for value in bag], dtype=dtype)
    lengths = torch.tensor([len(bag) for own in lists.values() for bag in own], dtype=torch.int32)
    return KeyedJaggedTensor(list(lists), values, (values % 7 - 2) / 4 if weighted else None, lengths)


def columns(features):
    parts = {key: {"values": own.values(), "lengths": own.lengths()} for key, own in features.to_dict().items()}
    for key in parts if features.weights_or_none() is not None else ():
        parts[key]["weights"] = features[key].weights()
    return pytree.tree_map(torch.Tensor.tolist, parts)


def tables(config, widths=(16,) * 6, means=()):
    features = {"products": ["item", "seen"], "places": ["place"], "tags": ["tags"], "cities": ["city"]}
    features |= {"shops": ["shop"], "days": ["day"]}
    return [
        config(
            IDS[keys[0]], width, name, feature_names=keys, init_fn=nn.init.normal_, **(MEAN if name in means else {})
        )
        for (name, keys), width in zip(features.items(), widths, strict=True)
    ]


def bags(weighted=False, means=("places", "tags", "days")):
    collection = EmbeddingBagCollection(tables(EmbeddingBagConfig, (8, 20, 4, 12, 16, 32), means), weighted)
    return Model(lambda m, features: m.sparse(features).values(), sparse=collection)


def position_weighted():
    processors = PositionWeightedModuleCollection(dict.fromkeys(IDS, LONGEST))
    for weights in processors.parameters():
        nn.init.normal_(weights)
    collection = FeatureProcessedEmbeddingBagCollection(bags(weighted=True, means=()).sparse, processors)
    return nn.Sequential(Model(lambda m, features: m.sparse(features).values(), sparse=collection))


def sequences():
    def forward(m, features):
        return torch.cat([own.to_padded_dense(3).flatten(1) for own in m.sparse(features).values()], 1)

    return Model(forward, sparse=EmbeddingCollection(tables(EmbeddingConfig)))


def by_embeddings(model, dtype=INT8, **options):
    mapping = {EmbeddingCollection: quantised.EmbeddingCollection}
    return quantize_embeddings(model, dtype, True, list(mapping), mapping, **options)


def for_inference(model, dtype=INT8, **options):
    return quantize_inference_model(model, quantization_dtype=dtype, **options)


def torch_export(model, example, path):
    shapes = ShapesCollection()
    for leaf in filter(torch.is_tensor, pytree.tree_leaves(example)):
        shapes[leaf] = {0: Dim.DYNAMIC}
    program = torch.export.export(model, example, dynamic_shapes=shapes.dynamic_shapes(model, example), strict=False)
    torch.export.save(program, path)
    return path


def assert_fused_and_as_eager(served, model, weighted=False, tolerance=1e-5):
    assert served.report.path == "fused"
    assert served.signature.shapes.rows_independent
    assert not [note for note in served.report.notes if note.warning]
    assert {feature.name: feature.ids for feature in served.signature.sparse} == IDS
    for rows, longest in [(1, 0), (4, 0), (1, LONGEST), (2, 1), (77, LONGEST)]:
        features = kjt(draw(rows, longest), weighted)
        assert_close(score(served, {"inputs": columns(features)})[0]["output"], model(features), tolerance)


ROUTES = {
    "serrate.export": (for_inference, serrate.export),
    "torch.export": (by_embeddings, torch_export),  # it can't trace what `quantize_inference_model` gives
}
each_route = pytest.mark.parametrize(("quantise", "export"), ROUTES.values(), ids=ROUTES)


@pytest.mark.slow
@each_route
@pytest.mark.parametrize("build", [bags, lambda: bags(weighted=True), sequences], ids=["bags", "weighted", "sequences"])
def test_tables_of_every_type_are_lookups_on_rows_that_stay_small(tmp_path, quantise, export, build):
    model = quantise(build(), per_table_weight_dtype=MIXED)
    weighted = getattr(model.sparse, "_is_weighted", False)
    served = load(export(model, (kjt(draw(6), weighted),), tmp_path / "model.pt2"))
    assert_fused_and_as_eager(served, model, weighted)
    held = {table.rows: table.dtype for table in served.report.tables}
    assert held == {1000: "int4", 30: "int8", 7: "float16", 11: "float32", 13: "int4", 5: "int4"}
    assert served.report.weight_bytes < 1000 * 16


@pytest.mark.slow
@each_route
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_32_bit_ids_and_half_results_are_served(tmp_path, quantise, export, dtype):
    model = quantise(bags(), output_dtype=dtype)
    served = load(export(model, (kjt(draw(6), dtype=torch.int32),), tmp_path / "model.pt2"))
    assert_fused_and_as_eager(served, model, tolerance=torch.finfo(dtype).eps)


@pytest.mark.slow
def test_position_weights_apply_to_quantised_rows(tmp_path):
    model = for_inference(position_weighted())
    assert_fused_and_as_eager(load(serrate.export(model, (kjt(draw(6)),), tmp_path / "model.pt2")), model)


@pytest.mark.slow
@each_route
def test_an_id_beyond_a_shortened_table_is_refused_and_never_scores_as_id_0(tmp_path, quantise, export):
    model = quantise(set_pruning_data(bags(), {"places": 20}))
    lists = draw(6) | {"place": [[1, 19]] * 6}
    served = load(export(model, (kjt(lists),), tmp_path / "model.pt2"))
    with pytest.raises(IdOutOfRange, match="place"):
        score(served, {"inputs": lists | {"place": [[20]] * 6}})


def batched(**options):
    specs = [("", 10, 8, SparseType.INT8, EmbeddingLocation.HOST)]
    module = IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", output_dtype=SparseType.FP32, **options)
    module.initialize_weights()
    packed = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(torch.randn(10, 8), 8)
    module.assign_embedding_weights([(packed[:, :-4], packed[:, -4:])])
    return module


LIST = torch.tensor([1, 9, 3, 3, 0], dtype=torch.int32), torch.tensor([0, 2, 2, 5], dtype=torch.int32)


@pytest.mark.slow
def test_fbgemms_module_is_served_by_itself(tmp_path):
    model = Model(lambda m, f_values, f_offsets: m.tables(f_values, f_offsets), tables=batched())
    served = load(serrate.export(model, LIST, tmp_path / "model.pt2"))
    assert (served.report.path, served.signature.sparse[0].ids) == ("fused", 10)
    assert_close(score(served, {"inputs": {"f": [[1, 9], [], [3, 3, 0]]}})[0]["output"], model(*LIST))


def test_quantised_results_are_refused_as_such(tmp_path):
    with pytest.raises(ExportError, match=r"sparse: its quantised tables give torch.int8 vectors"):
        serrate.export(for_inference(bags(), output_dtype=torch.int8), (kjt(draw(6)),), tmp_path / "model.pt2")


@pytest.mark.slow
def test_ids_that_the_model_computes_read_the_same_rows(tmp_path):
    model = Model(lambda m, f_values, f_offsets: m.tables(f_values * f_values % 7, f_offsets), tables=batched())
    served = load(serrate.export(model, LIST, tmp_path / "model.pt2"))
    assert served.report.path == "plain"
    assert_close(score(served, {"inputs": {"f": [[1, 9], [], [3, 3, 0]]}})[0]["output"], model(*LIST))


def test_pruned_rows_are_refused_as_such(tmp_path):
    tables = batched(index_remapping=[torch.tensor([*range(10), -1, -1], dtype=torch.int32)])
    model = Model(lambda m, f_values, f_offsets: m.tables(f_values, f_offsets), tables=tables)
    with pytest.raises(ExportError, match="tables: a quantised table has pruned rows"):
        serrate.export(model, LIST, tmp_path / "model.pt2")
    model = Model(lambda m, f_values, f_offsets: m.tables[0](f_values, f_offsets), tables=[tables])
    with pytest.raises(LoadError, match="pruned rows"):
        load(torch_export(model, LIST, tmp_path / "model.pt2"))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "name"), [(INT8, "int8"), (INT4, "int4")])
def test_a_quantised_dlrm_is_served_without_fbgemm(tmp_path, dtype, name):
    if os.environ.get("SERRATE_TEST_PYTHON"):
        assert subprocess.run([PYTHON, "-c", "import fbgemm_gpu"], capture_output=True, check=False).returncode
    model = for_inference(DLRM(EmbeddingBagCollection(tables(EmbeddingBagConfig)), 3, [32, 16], [16, 1]), dtype)
    path = serrate.export(model, (torch.randn(2, 3), kjt(draw(2))), tmp_path / "model.pt2")
    report = load(path).report
    assert (report.path, {table.dtype for table in report.tables}) == ("fused", {name})
    with serving(path, "--no-compile") as server:
        for rows in (1, 50):
            dense, lists = torch.randn(rows, 3), draw(rows)
            body = lists | {"dense_features": dense.tolist()}
            assert_close(server.predict({"inputs": body})["output"], model(dense, kjt(lists)), 1e-4)
        reply = server.client.post("/predict", json={"inputs": body | {"item": [[1005]] * rows}})
        assert reply.status_code == 422
        assert "1005" in reply.text
