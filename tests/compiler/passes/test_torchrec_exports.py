"""TorchRec models put through plain `torch.export`, with no IR."""

import pytest
from torch import nn

from tests.exports import Model, assert_close, flat, loaded, offsets, score
from tests.sparse_models import IDS, Case, bags, position_weighted, torchrec

pytestmark = pytest.mark.slow


def pooled(m, x, kjt):
    return m.ebc(kjt).values() * x[:, :1]


def hashed(m, x, kjt):
    ids = torchrec.KeyedJaggedTensor(kjt.keys(), m.hash(kjt.values()), lengths=kjt.lengths())
    return m.ebc(ids).values() * x[:, :1]


def attending(m, x, kjt):
    embedded = m.ec(kjt)
    history, target = embedded["a"].to_padded_dense(3), embedded["b"].values()
    return (history @ target.unsqueeze(2)).softmax(1).mul(history).sum(1) * x[:, :1]


def halves(m, x, kjt):
    first, rest = kjt.split([1, 2])
    return m.left(first).values(), m.right(rest).values() * x[:, :1]


def sequences():
    return torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(IDS, 4, "t", feature_names=["a", "b"])])


def dcn():
    from torchrec.models.dlrm import DLRM_DCN

    return Model(lambda m, x, kjt: m.net(x, kjt), net=DLRM_DCN(bags("a", "bc"), 3, [4], [4, 1], 2, 2))


def deepfm():
    from torchrec.models.deepfm import SimpleDeepFMNN

    return Model(lambda m, x, kjt: m.net(x, kjt), net=SimpleDeepFMNN(3, bags("a", "bc"), 4, 4))


def regrouped():
    from torchrec.modules.regroup import KTRegroupAsDict

    regroup = KTRegroupAsDict([["c", "a"], ["b", "a"]], ["user", "item"])
    return Model(lambda m, x, kjt: m.regroup([m.p(kjt), m.q(kjt)]), p=bags("ab"), q=bags("c"), regroup=regroup)


def regroup(m, x, kjt):
    return torchrec.KeyedTensor.regroup([m.ebc(kjt)], [["c", "a"], ["b"]])


def permuted(m, x, kjt):
    return m.ebc(kjt.permute([2, 0]))


def padded(m, x, kjt):
    return m.table(kjt["b"].to_padded_dense(2).long()).sum(1)


FUSED = {
    "offsets only": lambda: Case(Model(pooled, ebc=bags("a", "bc")), parts=("offsets",)),
    "weighted": lambda: Case(Model(pooled, ebc=bags("ca", "b", weighted=True)), weighted=True),
    "mean, and a key unread": lambda: Case(Model(pooled, ebc=bags("c", "a", pooling=torchrec.PoolingType.MEAN))),
    "half tables": lambda: Case(Model(pooled, ebc=bags("a", "bc", data_type=torchrec.DataType.FP16))),
    "a feature in two tables": lambda: Case(Model(lambda m, x, kjt: m.ebc(kjt), ebc=bags("ab", "ac"))),
    "position modules": lambda: Case(Model(pooled, ebc=position_weighted(together=False))),
    "a position collection": lambda: Case(Model(pooled, ebc=position_weighted(together=True))),
    "KTRegroupAsDict": lambda: Case(regrouped()),
    "regroup": lambda: Case(Model(regroup, ebc=bags("a", "bc"))),
    "permute": lambda: Case(Model(permuted, ebc=bags("a", "c"))),
    "split": lambda: Case(Model(halves, left=bags("a"), right=bags("cb"))),
    "a variable batch": lambda: Case(Model(pooled, ebc=bags("a", "bc")), variable=True),
    "hashed ids": lambda: Case(
        Model(hashed, ebc=bags("a", "bc"), hash=lambda ids: ids % 17), ids=range(-(2**61), 2**61)
    ),
    "DLRM-DCN": lambda: Case(dcn()),
    "DeepFM": lambda: Case(deepfm()),
    "attention": lambda: Case(Model(attending, ec=sequences()), keys="ab", one_id="b"),
    "sequences after a permute": lambda: Case(Model(lambda m, x, kjt: m.ec(kjt.permute([1, 0])), ec=sequences())),
    "a padded key": lambda: Case(Model(padded, table=nn.Embedding(IDS, 4))),
    "jagged results": lambda: Case(Model(lambda m, x, kjt: m.ec(kjt), ec=sequences())),
}
UNFUSED = {
    "a KJT result": lambda: Case(Model(lambda m, x, kjt: kjt.permute([2, 0]))),
    "ids cut to 32 bits, then hashed": lambda: Case(
        Model(hashed, ebc=bags("a", "bc"), hash=lambda ids: ids.int().long() % 17), ids=range(2**61)
    ),
}
QUICK = [
    "offsets only",
    "a position collection",
    "split",
    "hashed ids",
    "ids cut to 32 bits, then hashed",
    "a KJT result",
]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in FUSED | UNFUSED]
)
def test_a_dynamic_export_scores_as_eager_and_is_fused_where_it_reads_a_table_by_a_features_ids(tmp_path, name):
    case = (FUSED | UNFUSED)[name]()
    served = case.check(case.save(tmp_path / "model.pt2"))
    assert served.report.path == ("fused" if name in FUSED else "plain")
    assert served.signature.shapes.rows_independent


def test_a_fixed_number_of_ids_leaves_position_weights_their_whole_length(tmp_path):
    case = FUSED["a position collection"]()
    served = case.check(case.save(tmp_path / "model.pt2", dynamic=False))
    assert [feature.max_length for feature in served.signature.sparse] == [3, 4, 5]


def test_a_one_id_target_is_found_although_the_number_of_ids_is_fixed(tmp_path):
    case = FUSED["attention"]()
    served = case.check(case.save(tmp_path / "model.pt2", dynamic=False, rows=12))
    assert [(feature.min_length, feature.max_length) for feature in served.signature.sparse] == [(0, None), (1, 1)]


def test_two_kjts_keep_their_own_lists_for_a_key_that_they_share(tmp_path):
    def kjt(keys, *lists):
        return torchrec.KeyedJaggedTensor(list(keys), flat(lists), lengths=offsets(lists).diff())

    model = Model(lambda m, user, item: m.p(user).values() * m.q(item).values(), p=bags("ab"), q=bags("ca"))
    example = {"user": kjt("ab", [1], [2, 3], [4], []), "item": kjt("ac", [1], [2, 3], [4], [5])}
    served = loaded(tmp_path, model, example, dynamic=False)
    (found,) = score(served, {"inputs": {"user.a": [[3, 4]], "b": [[5]], "item.a": [[7]], "c": [[9]]}})
    assert_close(found["output"], model(kjt("ab", [3, 4], [5]), kjt("ac", [7], [9])))


@pytest.mark.parametrize("way", [{"dynamic": False}, {"dynamic": False, "rows": 1}, {"strict": True}], ids=str)
@pytest.mark.parametrize("name", ["weighted", "position modules", "hashed ids", "DLRM-DCN"])
def test_fixed_and_strict_exports_are_fused_too(tmp_path, name, way):
    case = FUSED[name]()
    assert case.check(case.save(tmp_path / "model.pt2", **way)).report.path == "fused"
