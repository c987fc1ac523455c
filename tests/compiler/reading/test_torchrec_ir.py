"""IR archives in the forms that TorchRec's own serializer writes and the shared exports lack."""

import json
import zipfile
from functools import partial

import pytest
import torch
from torch import Tensor

from serrate.errors import LoadError
from tests.exports import Model, load
from tests.sparse_models import Case, bags, position_weighted, torchrec

pytestmark = pytest.mark.slow


def placeholder(name):
    """That operator of the IR, which the exporter may have defined already."""
    if not hasattr(torch.ops.torchrec, name):

        @torch.library.custom_op(f"torchrec::{name}", mutates_args=())
        def lookup(tensors: list[Tensor | None], batch_size: int, dims: list[int]) -> list[Tensor]:
            raise NotImplementedError

        @lookup.register_fake
        def _(tensors, batch_size, dims):
            rows = torch.library.get_ctx().new_dynamic_size() if "dynamic" in name else batch_size
            return [torch.empty(rows, dim) for dim in dims]

    return getattr(torch.ops.torchrec, name)


def look_up(operator, ebc, kjt):
    tensors = [kjt.values(), kjt.weights_or_none(), kjt.lengths_or_none(), kjt.offsets_or_none()]
    pooled = operator(tensors, kjt.stride(), ebc._lengths_per_embedding)
    return torchrec.KeyedTensor(ebc._embedding_names, ebc._lengths_per_embedding, torch.cat(pooled, 1))


def describe(module):
    kind = type(module).__name__
    if kind == "EmbeddingBagCollection":
        tables = [
            {"name": t.name, "embedding_dim": 4, "feature_names": t.feature_names, "pooling": t.pooling.value}
            for t in module.embedding_bag_configs()
        ]
        details = {"tables": tables, "is_weighted": module.is_weighted()}
    elif kind == "FeatureProcessedEmbeddingBagCollection":
        together = hasattr(module._feature_processors, "max_feature_lengths")
        details = {"is_fp_collection": together, "features": [] if together else list("abc")}
    elif kind == "PositionWeightedModule":
        details = {"max_feature_length": len(module.position_weight)}
    elif kind == "PositionWeightedModuleCollection":
        details = {"max_feature_lengths": list(module.max_feature_lengths.items())}
    else:
        return
    text = json.dumps({"typename": kind, "metadata_dict": details}).encode()
    module.register_buffer("ir_metadata", torch.tensor(list(text), dtype=torch.uint8), persistent=False)


def encapsulate(model, operator="ir_emb_lookup"):
    """Each child of `model` becomes one placeholder."""
    for module in model.modules():
        describe(module)
    for child in model.children():
        child.forward = partial(look_up, placeholder(operator), getattr(child, "_embedding_bag_collection", child))
    return tuple(name for name, _ in model.named_children())


def pooled(m, x, kjt):
    return m.ebc(kjt).values() * x[:, :1]


def rotated(kjt):
    """Each key gets the lists of another."""
    moved = kjt.permute([2, 0, 1])
    return torchrec.KeyedJaggedTensor(kjt.keys(), moved.values(), lengths=moved.lengths())


def twice(m, x, kjt):
    return m.ebc(kjt).values(), m.other(rotated(kjt)).values()


def tied():
    ebc, other = bags("a", "b"), bags("c", "b")
    other.embedding_bags["t0"].weight = ebc.embedding_bags["t1"].weight
    return Model(twice, ebc=ebc, other=other)


def called_twice(m, x, kjt):
    return m.ebc(kjt).values(), m.ebc(rotated(kjt)).values()


CASES = {
    "a permuted subset": lambda: Case(Model(lambda m, x, kjt: m.ebc(kjt.permute([2, 0])), ebc=bags("a", "c"))),
    "a split": lambda: Case(Model(lambda m, x, kjt: m.ebc(kjt.split([1, 2])[1]), ebc=bags("cb")), parts=("offsets",)),
    "called twice": lambda: Case(Model(called_twice, ebc=bags("a", "b"))),
    "tied tables": lambda: Case(tied()),
    "half tables": lambda: Case(Model(pooled, ebc=bags("a", "bc", data_type=torchrec.DataType.FP16))),
    "a feature in two tables": lambda: Case(Model(lambda m, x, kjt: m.ebc(kjt), ebc=bags("ab", "ac"))),
    "whole position modules": lambda: Case(Model(pooled, ebc=position_weighted(together=False))),
    "a whole position collection": lambda: Case(Model(pooled, ebc=position_weighted(together=True))),
    "position modules, given weights": lambda: Case(Model(pooled, ebc=position_weighted(False)), weighted=True),
    "a position collection, given weights": lambda: Case(Model(pooled, ebc=position_weighted(True)), weighted=True),
}


@pytest.mark.parametrize("name", CASES)
def test_placeholders_score_as_the_modules_they_stand_for(tmp_path, name):
    case = CASES[name]()
    assert case.check(case.save(tmp_path / "model.pt2", prepare=encapsulate)).report.path == "fused"


@pytest.mark.parametrize("variable", [False, True])
def test_the_batch_size_may_be_known_only_at_run_time(tmp_path, variable):
    case = Case(Model(lambda m, x, kjt: m.ebc(kjt).values().tanh(), ebc=bags("a", "bc")), variable=variable)
    path = case.save(tmp_path / "model.pt2", prepare=partial(encapsulate, operator="ir_dynamic_batch_emb_lookup"))
    assert case.check(path).report.path == "fused"


def test_a_batch_that_is_fixed_at_one_row_is_fused_and_has_its_ids_checked(tmp_path):
    case = Case(Model(pooled, ebc=bags("a", "bc")))
    served = load(case.save(tmp_path / "model.pt2", rows=1, dynamic=False, prepare=encapsulate))
    assert served.report.path == "fused"
    assert all(feature.ids for feature in served.signature.sparse)
    case.check(tmp_path / "model.pt2")


def test_a_collection_under_a_second_name_is_refused_because_export_drops_its_keys(tmp_path):
    ebc = bags("a", "b")
    path = Case(Model(twice, ebc=ebc, other=ebc)).save(tmp_path / "model.pt2", prepare=encapsulate)
    with pytest.raises(LoadError, match="does not say which keys reach 'other'"):
        load(path, device="cpu")


def test_a_kjt_may_have_the_four_leaves_of_older_releases(tmp_path):
    case = Case(Model(pooled, ebc=bags("a", "bc")))
    new, old = case.save(tmp_path / "new.pt2", prepare=encapsulate), tmp_path / "old.pt2"
    with zipfile.ZipFile(new) as source, zipfile.ZipFile(old, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, with_four_leaves(content) if name.endswith("models/model.json") else content)
    assert case.check(old).report.path == "fused"


def with_four_leaves(text):
    """The KJT is the last argument of every call, so its last two leaves end each list of inputs."""
    export = json.loads(text)
    module = export["graph_module"]
    del module["graph"]["inputs"][-2:], module["signature"]["input_specs"][-2:]
    for call in filter(None, (entry.get("signature") for entry in module["module_call_graph"])):
        spec = json.loads(call["in_spec"])
        del spec[1]["children_spec"][0]["children_spec"][-1]["children_spec"][4:], call["inputs"][-2:]
        call["in_spec"] = json.dumps(spec)
    return json.dumps(export)
