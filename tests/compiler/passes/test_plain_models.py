"""Models with no TorchRec, each exported here and compared with its eager self."""

import warnings
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.export import Dim

from serrate.errors import IdOutOfRange, LoadError
from tests.exports import Model, assert_close, flat, load, loaded, offsets, score, starts

EXAMPLE = [[1, 2, 3], [], [4], [5, 6]]
LISTS = [[], [7, 7, 0, 9], [3], [], list(range(10)) * 70]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def bags(lists, dtype=torch.int64):
    return {"f_values": flat(lists, dtype), "f_offsets": starts(lists, dtype)}


def assert_scores_lists(served, model, lists=LISTS, arguments=bags, tolerance=1e-5):
    for rows in (lists, [[]], [[2]]):
        assert_close(score(served, {"inputs": {"f": rows}})[0]["output"], model(**arguments(rows)), tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_an_embedding_bag_is_fused_under_any_pooling(tmp_path, mode, device):
    model = Model(lambda m, f_values, f_offsets: m.bag(f_values, f_offsets), bag=nn.EmbeddingBag(10, 3, mode=mode))
    served = loaded(tmp_path, model, bags(EXAMPLE), device=device)
    assert (served.report.path, served.signature.sparse[0].ids) == ("fused", 10)
    assert_scores_lists(served, model)


def test_offsets_with_a_last_entry_are_told_from_those_without(tmp_path):
    bag = nn.EmbeddingBag(10, 3, include_last_offset=True, padding_idx=7)
    model = Model(lambda m, f_values, f_offsets: m.bag(f_values, f_offsets), bag=bag)

    def arguments(lists):
        return {"f_values": flat(lists), "f_offsets": offsets(lists)}

    served = loaded(tmp_path, model, arguments(EXAMPLE))
    assert served.report.path == "fused"
    assert_scores_lists(served, model, arguments=arguments)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_tables_and_int32_ids_are_served(tmp_path, dtype):
    model = Model(
        lambda m, f_values, f_offsets: m.head(m.bag(f_values, f_offsets).float()),
        bag=nn.EmbeddingBag(10, 8, dtype=dtype),
        head=nn.Linear(8, 1),
    )
    served = loaded(tmp_path, model, bags(EXAMPLE, torch.int32))
    assert (served.report.path, served.signature.shapes.rows_independent) == ("fused", True)
    assert_scores_lists(served, model, arguments=lambda lists: bags(lists, torch.int32), tolerance=1e-3)


def test_a_lookup_that_differs_only_on_long_lists_is_not_fused(tmp_path):
    def forward(m, f_values, f_lengths):
        starts = f_lengths.cumsum(0) - f_lengths
        return m.bag(f_values, torch.where(f_lengths > 500, starts + 1, starts))

    def arguments(lists):
        return {"f_values": flat(lists), "f_lengths": offsets(lists).diff()}

    model = Model(forward, bag=nn.EmbeddingBag(10, 3, mode="sum"))
    served = loaded(tmp_path, model, arguments(EXAMPLE))
    assert served.report.path == "plain"
    assert_scores_lists(served, model, arguments=arguments, tolerance=1e-3)


def test_features_of_mixed_widths_reach_the_graph_in_its_order(tmp_path):
    names = [f"f{i}" for i in range(9)]

    def forward(m, features):
        pooled = [bag(features[f"{n}_values"], features[f"{n}_offsets"]) for n, bag in zip(names, m.bags, strict=True)]
        again = m.bags[0](features["f2_values"], features["f2_offsets"])
        joined = torch.cat([*pooled, again], 1)
        return {"all": joined, "part": joined[:, 3:11], "stacked": torch.stack(pooled[::2], 1)}

    def arguments(columns):
        parts = {"values": flat, "offsets": starts}
        return {"features": {f"{n}_{part}": make(columns[n]) for n in names for part, make in parts.items()}}

    model = Model(forward, bags=nn.ModuleList(nn.EmbeddingBag(20 + i, 2 + i % 2) for i in range(9)))
    served = loaded(tmp_path, model, arguments(dict.fromkeys(names, EXAMPLE)))
    assert served.report.path == "fused"
    assert [feature.ids for feature in served.signature.sparse] == [20, 21, 20, 23, 24, 25, 26, 27, 28]
    columns = {name: [[i, 19], [], [i + 1] * i] for i, name in enumerate(names)}
    (found,) = score(served, {"inputs": columns})
    for name, expected in model(**arguments(columns)).items():
        assert_close(found[name], expected)


def test_a_graph_that_writes_into_pooled_columns_keeps_its_meaning(tmp_path):
    def forward(m, f_values, f_offsets):
        pooled = m.bag(f_values, f_offsets)
        joined = torch.cat([pooled, pooled], 1)
        joined[:, :2] *= 3
        return m.head(joined) + pooled

    head = nn.Sequential(nn.Linear(6, 3), nn.ReLU(inplace=True), nn.Dropout(0.5))
    model = Model(forward, bag=nn.EmbeddingBag(10, 3), head=head)
    served = loaded(tmp_path, model, bags(EXAMPLE))
    assert (served.report.path, served.report.warnings) == ("fused", ())
    assert_scores_lists(served, model)


def test_hashed_ids_have_no_range(tmp_path):
    model = Model(lambda m, f_values, f_offsets: m.bag(f_values % 10, f_offsets), bag=nn.EmbeddingBag(10, 3))
    served = loaded(tmp_path, model, bags(EXAMPLE))
    assert served.signature.sparse[0].ids is None
    assert_scores_lists(served, model, [[2**63 - 1, -5], [2**40]])


@pytest.mark.parametrize("device", DEVICES)
def test_an_id_that_the_model_shifts_out_of_its_table_is_refused_and_harms_nothing(tmp_path, device):
    model = Model(lambda m, f_values, f_offsets: m.bag(f_values - 1, f_offsets), bag=nn.EmbeddingBag(10, 3))
    served = loaded(tmp_path, model, bags(EXAMPLE), device=device)
    with pytest.raises(IdOutOfRange, match="1 to 10"):
        score(served, {"inputs": {"f": [[0]]}})
    assert_scores_lists(served, model, [[10, 1]])


def test_each_column_of_an_integer_tensor_may_index_its_own_table(tmp_path):
    model = Model(lambda m, x: m.a(x[:, 0]) + m.b(x[:, 1]), a=nn.Embedding(5, 2), b=nn.Embedding(50, 2))
    served = loaded(tmp_path, model, {"x": torch.ones(3, 2, dtype=torch.int64)})
    assert_close(score(served, {"inputs": {"x": [[4, 49]]}})[0]["output"], model(torch.tensor([[4, 49]])))
    for row in ([5, 0], [0, 50]):
        with pytest.raises(IdOutOfRange):
            score(served, {"inputs": {"x": [row]}})


def test_a_feature_that_stands_for_one_id_per_row_takes_exactly_one(tmp_path):
    def forward(m, item_values, item_lengths, f_values, f_offsets):
        return torch.cat([m.items(item_values), m.bag(f_values, f_offsets)], 1)

    model = Model(forward, items=nn.Embedding(10, 2), bag=nn.EmbeddingBag(10, 3))
    ones = torch.ones(4, dtype=torch.int64)
    served = loaded(tmp_path, model, {"item_values": ones, "item_lengths": ones.clone(), **bags(EXAMPLE)})
    assert [(f.min_length, f.max_length) for f in served.signature.sparse] == [(1, 1), (0, None)]
    assert served.signature.shapes.rows_independent


def test_features_whose_lengths_must_match_run_each_request_alone(tmp_path):
    def forward(m, a_values, a_offsets, b_values, b_offsets):
        return m.bag(a_values, a_offsets, m.scale(b_values).squeeze(1))

    model = Model(forward, bag=nn.EmbeddingBag(10, 3, mode="sum"), scale=nn.Embedding(10, 1))
    example = {
        f"{name}_{part}": make(EXAMPLE) for name in "ab" for part, make in [("values", flat), ("offsets", starts)]
    }
    served = loaded(tmp_path, model, example)
    assert not served.signature.shapes.rows_independent
    assert_close(score(served, {"inputs": {"a": EXAMPLE, "b": EXAMPLE}})[0]["output"], model(**example))


def test_a_static_export_takes_any_number_of_ids_once_fused(tmp_path):
    model = Model(lambda m, f_values, f_offsets: m.bag(f_values, f_offsets), bag=nn.EmbeddingBag(10, 3))
    served = loaded(tmp_path, model, bags(EXAMPLE), dynamic=False)
    assert served.signature.shapes.id_counts == ()
    assert "fixed at 4 rows" in served.report.warnings[0]
    assert_scores_lists(served, model, LISTS[1:])


def test_a_fixed_number_of_ids_is_made_up_in_a_padding_row(tmp_path):
    model = Model(lambda m, f_values, f_offsets: m.bag(f_values * 3 % 10, f_offsets), bag=nn.EmbeddingBag(10, 3))
    served = loaded(tmp_path, model, bags(EXAMPLE), dynamic=False)
    assert [(bound.min, bound.max) for bound in served.signature.shapes.id_counts] == [(6, 6)]
    assert_scores_lists(served, model, [[1, 9], [], [3]])


def test_a_stated_minimum_and_maximum_are_kept(tmp_path):
    served = loaded(tmp_path, Model(lambda m, x: x * 2), {"x": torch.ones(5)}, {"x": {0: Dim("b", min=4, max=9)}})
    assert (served.signature.shapes.min_rows, served.signature.shapes.max_rows) == (4, 9)


def test_one_row_is_padded_where_the_graph_would_squeeze_it_away(tmp_path):
    model = Model(lambda m, x: (x * 2).squeeze())
    served = loaded(tmp_path, model, {"x": torch.ones(5, 3)})
    assert score(served, {"inputs": {"x": [[1, 2, 3]]}}) == [{"output": [[2, 4, 6]]}]


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x.softmax(0),
        lambda m, x: x + 1e-4 * x.mean(0),
        lambda m, x: x / x.shape[0],
        lambda m, x: x.cumsum(0),
        lambda m, x: x + torch.arange(x.shape[0])[:, None],
        lambda m, x: x @ x.T,
        lambda m, x: torch.cond(x.sum() > 1e6, lambda x: -x, lambda x: x * 2, (x,)),
    ],
    ids=["softmax", "a faint mean", "the size", "earlier rows", "the position", "all pairs", "a branch"],
)
def test_rows_that_see_each_other_are_found(tmp_path, forward):
    model = Model(forward)
    served = loaded(tmp_path, model, {"x": torch.randn(4, 3)})
    assert not served.signature.shapes.rows_independent
    for x in (torch.randn(1, 3), torch.randn(6, 3)):
        assert_close(score(served, {"inputs": {"x": x.tolist()}})[0]["output"], model(x))


Result = namedtuple("Result", "click extra")
torch.utils._pytree._register_namedtuple(Result, serialized_type_name="tests.Result")


def test_nested_arguments_and_results_get_flat_names(tmp_path):
    def forward(m, user, item, scale):
        with torch.no_grad():
            total = (user["age"] + item["age"] + item["price"]).masked_fill(user["new"], float("-inf"))
        return Result(total * scale, {"pair": (total, total > 0), "loss": total.sum()})

    example = {"user": {"age": torch.ones(3), "new": torch.zeros(3).bool()}, "scale": 2}
    served = loaded(tmp_path, Model(forward), example | {"item": {"age": torch.ones(3), "price": torch.ones(3)}})
    (found,) = score(
        served, {"inputs": {"user.age": [1, 1], "item.age": [2, 2], "price": [4, 4], "new": [False, True]}}
    )
    assert found == {"click": [14, -torch.inf], "extra.pair_0": [7, -torch.inf], "extra.pair_1": [True, False]}
    assert served.report.warnings == ("the result 'extra.loss' has no entry per row, so it is left out",)


def test_a_flat_score_for_each_id_is_refused_as_such(tmp_path):
    model = Model(lambda m, f_values, f_offsets: m.table(f_values).sum(1), table=nn.Embedding(10, 3))
    with pytest.raises(LoadError, match="an entry for each id"):
        loaded(tmp_path, model, bags(EXAMPLE))


def test_a_dense_model_with_attention_and_norms_is_served(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Model(lambda m, x: m.norm(m.layer(x).mean(1)), layer=layer, norm=nn.BatchNorm1d(8))
    served, x = loaded(tmp_path, model, {"x": torch.randn(3, 5, 8)}), torch.randn(2, 5, 8)
    assert served.signature.shapes.rows_independent
    assert_close(score(served, {"inputs": {"x": x.tolist()}})[0]["output"], model(x))


def test_a_decomposed_export_is_served_too(tmp_path):
    model = Model(
        lambda m, f_values, f_offsets: m.head(m.bag(f_values, f_offsets)),
        bag=nn.EmbeddingBag(10, 3),
        head=nn.Linear(3, 2),
    )
    shapes = {name: {0: Dim.AUTO} for name in bags(EXAMPLE)}
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(model, (), bags(EXAMPLE), dynamic_shapes=shapes).run_decompositions()
    torch.export.save(program, tmp_path / "model.pt2")
    served = load(tmp_path / "model.pt2", device="cpu")
    assert served.report.path == "fused"
    assert_scores_lists(served, model)


def test_a_model_exported_in_training_mode_is_refused(tmp_path):
    model = Model(lambda m, x: m.drop(x), drop=nn.Dropout(0.5)).train()
    with pytest.raises(LoadError, match=r"differently each time: call model.eval\(\)"):
        loaded(tmp_path, model, {"x": torch.ones(3, 4)})


@pytest.mark.parametrize("lists", [EXAMPLE, [[1], [2], [3]]])
def test_lists_that_are_not_named_as_lists_are_refused_with_the_names_to_use(tmp_path, lists):
    model = Model(lambda m, ids, offsets: m.bag(ids, offsets), bag=nn.EmbeddingBag(10, 3))
    with pytest.raises(LoadError, match="f_values with f_offsets"):
        loaded(tmp_path, model, {"ids": flat(lists), "offsets": starts(lists)})
