"""The native engine against the eager model, forced, so that it runs whether or not it would measure faster."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from serrate.core import extension
from serrate.core.samples import sample
from serrate.core.settings import BackendName, TableDtype
from serrate.engine.backends import Unsupported
from serrate.engine.backends.eager import DeviceCopies, EagerBackend
from serrate.engine.backends.native.layers import NativeLayers
from serrate.engine.device import CPU
from serrate.engine.partition import partition
from serrate.engine.route import Method
from serrate.graph.nodes import operator_of
from tests.exports import Model, assert_close, flat, load, save, score, starts

pytestmark = pytest.mark.slow

IDS, WIDTH = 30, 12


def interactions(m, x, pooled):
    vectors = torch.stack([m.bottom(x).relu(), *pooled], 1)
    i, j = torch.triu_indices(3, 3, 1)
    return m.top(torch.cat([vectors[:, 0], torch.bmm(vectors, vectors.transpose(1, 2))[:, i, j]], 1))


def factorization(m, x, pooled):
    vectors = torch.stack(pooled, 1)
    return ((vectors.sum(1) * vectors.sum(1) - (vectors * vectors).sum(1)).sum(-1, keepdim=True) / 2).sigmoid()


def encoder(m, x, pooled):
    """torch's own layer puts the positions first, so the rows lie in other dimensions too."""
    return m.encoder(
        torch.cat(pooled, 1).view(-1, 6, 4), src_key_padding_mask=torch.cat([x > 0, x[:, :1] != x[:, :1]], 1)
    )[:, -1]


def activation_unit(m, x, pooled):
    hidden = m.bottom((x[:, None] * pooled[0][:, :3, None]).view(-1, 5))
    centred = hidden - hidden.mean(1, keepdim=True)
    gate = (centred / (centred.pow(2) + 0.1).sum(1, keepdim=True).sqrt()).sigmoid()
    return ((1 - gate) * hidden).view(-1, 3, WIDTH).softmax(1).sum(2)


GRAPHS = {
    "encoder": encoder,
    "activation unit": activation_unit,
    "interactions": interactions,
    "factorization": factorization,
    "cross": lambda m, x, pooled: pooled[0] * m.bottom(x) + pooled[1].tanh() * m.scale,
    "broadcast": lambda m, x, pooled: x[:, :, None] * pooled[0][:, None, ::5] - x[:, 2, None, None],
    "product": lambda m, x, pooled: pooled[0].view(-1, 3, 4) @ pooled[1].view(-1, 4, 3),
    "matrix": lambda m, x, pooled: (x @ m.bottom.weight.T).relu().chunk(2, 1)[1],
    "addmm": lambda m, x, pooled: torch.addmm(m.scale, x, m.bottom.weight.T).relu(),
    "normalized": lambda m, x, pooled: m.norm(x[:, :4]) + m.norm(pooled[0].view(-1, 4, 3)).sum(2),
    "unchanged": lambda m, x, pooled: {"x": x, "last": pooled[1][:, -1], "all": x.sum((1,))},
    "a layer read twice": lambda m, x, pooled: (hidden := m.bottom(x)).relu() + hidden + pooled[0],
    "a learned vector": lambda m, x, pooled: torch.cat([m.scale.expand(x.shape[0], -1), pooled[0]], 1),
    "the user's tower": lambda m, x, pooled: {
        "user": (user := (m.bottom(x).relu() + pooled[0]) @ m.bottom.weight @ m.bottom.weight.T),
        "fit": user * pooled[1],
    },
}


def model_of(graph, mode="sum"):
    def forward(m, x, a_values, a_offsets, b_values, b_offsets):
        return graph(m, x, [m.a(a_values, a_offsets), m.b(b_values, b_offsets)])

    torch.manual_seed(0)
    tables = {name: nn.EmbeddingBag(IDS, WIDTH, mode=mode) for name in "ab"}
    top = nn.Sequential(nn.Linear(WIDTH + 3, 130), nn.ReLU(), nn.Linear(130, 70), nn.ReLU(), nn.Linear(70, 1))
    norm = nn.BatchNorm1d(4)
    for numbers in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(numbers, 0.5, 2)
    tables["encoder"] = nn.TransformerEncoderLayer(4, 2, 20, batch_first=True, activation="gelu")
    return Model(
        forward, **tables, norm=norm, bottom=nn.Linear(5, WIDTH), top=top, scale=nn.Parameter(torch.randn(WIDTH))
    )


def request(count, seed=0, shared=()):
    """A body, and the eager model's arguments."""
    rng = np.random.default_rng(seed)
    columns = {name: [rng.integers(IDS, size=rng.integers(4)).tolist() for _ in range(count)] for name in "ab"}
    columns["x"] = rng.normal(size=(count, 5)).astype(np.float32).tolist()
    columns |= {name: columns[name][:1] * count for name in shared}
    body = {"shared": {name: columns[name][0] for name in shared}, "rows": count}
    body["inputs"] = {name: column for name, column in columns.items() if name not in shared}
    lists = {
        f"{name}_{part}": make(columns[name]) for name in "ab" for part, make in [("values", flat), ("offsets", starts)]
    }
    return body, {"x": torch.tensor(columns["x"]), **lists}


def exported(tmp_path, model, **settings):
    return load(save(tmp_path / "model.pt2", model, request(9)[1]), **{"backend": BackendName.NATIVE} | settings)


def backends(loaded):
    return {backend for route in loaded.report.routes for backend in route.stages}


def check(loaded, model, *requests):
    for answer, (_, arguments) in zip(score(loaded, *[body for body, _ in requests]), requests, strict=True):
        expected = model(**arguments)
        for name, values in (expected if isinstance(expected, dict) else {"output": expected}).items():
            assert_close(answer[name], values, 1e-4)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "encoder")) for n in GRAPHS])
def test_it_gives_the_eager_models_scores_at_any_size_whatever_is_shared(tmp_path, name):
    model = model_of(GRAPHS[name])
    loaded = exported(tmp_path, model)
    assert backends(loaded) <= {"native lookup", "native"}
    for count in (1, 2, 7, 121, 500):
        check(loaded, model, request(count, count))
    extension.native.use_lanes(8)
    try:
        check(loaded, model, request(23))
    finally:
        extension.native.use_lanes(16)
    for shared in ("x", "xa", "b", "xab"):
        check(loaded, model, request(300, 1, shared))
        check(loaded, model, *[request(count, count, shared) for count in (84, 1, 150, 17)])
        check(loaded, model, request(30, 2, shared), request(30, 3, "a"))


@pytest.mark.parametrize(("mode", "table_dtype"), [("mean", "exact"), ("max", "exact"), ("sum", "fp16")])
def test_it_pools_as_the_model_does(tmp_path, mode, table_dtype):
    model = model_of(GRAPHS["cross"], mode)
    for table in (model.a, model.b):
        table.weight.data = (table.weight.data * 8).round() / 8  # exact in fp16, and so are its sums
    loaded = exported(tmp_path, model, table_dtype=TableDtype(table_dtype))
    check(loaded, model, request(40), request(20, 1, "a"))


def test_a_stage_that_reads_only_shared_features_runs_once_for_each_request(tmp_path):
    """It shows in rows that wrongly claim to share: all get the first one's result."""
    loaded = exported(tmp_path, model_of(GRAPHS["the user's tower"]))
    assert backends(loaded) == {"native lookup", "native"}
    rows = sample(loaded.signature, np.random.default_rng(0), 300, 3)
    user = loaded.engine.score(replace(rows, shared=frozenset("xa"), requests=[200, 100]))["user"].values
    assert np.unique(user, axis=0, return_index=True)[1].tolist() in ([0, 200], [200, 0])


@pytest.mark.parametrize(
    "unusual",
    [
        lambda m, hidden: hidden.sin(),
        lambda m, hidden: hidden.abs() ** 1.5,
        lambda m, hidden: (hidden.double() * 3).float(),
        lambda m, hidden: torch.cat([hidden[:, :3].cumsum(1), hidden[:, 3:]], 1),
    ],
)
def test_an_operator_that_it_lacks_costs_its_own_stage_and_not_the_model(tmp_path, unusual):
    model = model_of(lambda m, x, pooled: m.top(torch.cat([unusual(m, m.bottom(x) + pooled[0]), x[:, :3]], 1)))
    loaded = exported(tmp_path, model)
    assert loaded.report.routes[0].stages == ("native lookup", "native", "eager", "native")
    check(loaded, model, request(700), request(1, 1))


def test_after_rows_have_seen_each_other_it_takes_the_layers_that_keep_to_a_line(tmp_path):
    def graph(m, x, pooled):
        hidden = m.bottom(x - x.mean(0)).relu()
        gated = torch.layer_norm(hidden, [WIDTH]).sigmoid() * hidden
        return gated + m.bottom(x.mean(0, keepdim=True)) + pooled[0]  # of another height, so torch broadcasts it

    loaded = exported(tmp_path, model := model_of(graph))
    steps = [step for step in loaded.engine.plan.routes[1].steps if step.method == Method("native")]
    assert {"aten.linear", "aten.layer_norm", "aten.mul"} <= {operator_of(n) for s in steps for n in s.stage.nodes}
    check(loaded, model, request(70))
    check(loaded, model, request(1, 1))


@pytest.mark.parametrize(
    ("layer", "read"),
    [
        (nn.GRU(4, 9, 2, batch_first=True), lambda layer, x: layer(x)[1][-1]),
        (nn.GRU(4, 5, bias=False, bidirectional=True), lambda layer, x: layer(x.transpose(0, 1))[0].sum(0)),
        (nn.LSTM(4, 9, 2, batch_first=True, bidirectional=True), lambda layer, x: layer(x)[1][1].sum(0)),
        (nn.Conv1d(5, 6, 2, stride=2, padding=3, dilation=2), lambda layer, x: layer(x).tril(1).flatten(1)),
        (nn.Conv1d(1, 6, 1), lambda layer, x: layer(x.flatten(1)[:, None]).triu().flatten(1)),
    ],
    ids=["GRU", "GRU both ways", "LSTM", "convolution", "pointwise convolution"],
)
@pytest.mark.filterwarnings("ignore:The tensor attributes")  # torch's own recurrent layers, as they are exported
def test_it_takes_recurrent_layers_and_convolutions(tmp_path, layer, read):
    model, x = Model(lambda m, x: read(m.layer, x), layer=layer).eval(), torch.randn(11, 5, 4)
    loaded = load(save(tmp_path / "model.pt2", model, {"x": x[:3].clone()}), backend=BackendName.NATIVE)
    assert backends(loaded) == {"native"}
    assert_close(score(loaded, {"inputs": {"x": x.tolist()}})[0]["output"], model(x), 1e-5)


@pytest.mark.parametrize(("hidden", "options"), [(2, {"num_layers": 2}), (3, {"proj_size": 2})])
@pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:LSTM with projections")
def test_a_recurrent_layer_that_it_cannot_unroll_leaves_it_the_other_layers(tmp_path, hidden, options):
    layer, x = nn.LSTM(4, hidden, batch_first=True, bidirectional=True, **options), torch.randn(5, 130, 4)
    model = Model(lambda m, x: m.head(m.layer(x)[0][:, -1]).relu(), layer=layer, head=nn.Linear(4, 8)).eval()
    loaded = load(save(tmp_path / "model.pt2", model, {"x": x[:3].clone()}), backend=BackendName.NATIVE)
    assert backends(loaded) > {"native"}
    assert_close(score(loaded, {"inputs": {"x": x.tolist()}})[0]["output"], model(x), 1e-5)


def test_an_infinite_weight_stays_with_torch_where_zero_times_it_is_nan(tmp_path):
    model = model_of(lambda m, x, pooled: {"top": interactions(m, x, pooled), "finite": x.sum(1)})
    model.top[4].weight.data[0, :] = model.top[4].weight.data[0, :].abs()
    model.top[2].weight.data[0, 0] = math.inf
    assert exported(tmp_path, model).report.routes[0].stages == ("native lookup", "eager")


def test_stages_hand_over_booleans_and_tensors_whose_rows_are_not_first(tmp_path):
    def graph(m, x, pooled):
        hidden = m.bottom(given := pooled[0][:, :10].view(-1, 2, 5).transpose(0, 1))
        mixed = torch.where(given[..., :1] > 0, hidden.sin(), hidden.cumsum(0)).sin()  # torch would do a compared layer
        return (mixed.reshape(-1, WIDTH) @ m.bottom.weight).view(2, -1, 5).sum(0) * (given > 1).cumsum(2)[0]

    loaded = exported(tmp_path, model := model_of(graph))
    assert loaded.report.routes[0].stages.count("native") >= 2
    check(loaded, model, request(130), request(1, 1))


@pytest.mark.parametrize(
    ("graph", "native"),
    [
        (lambda m, ids: m.head((ids != 0).float()) / (ids > 3).sum(1, keepdim=True), True),
        (lambda m, ids: m.head((ids == (1 << 24) + 1).float()), False),
        (lambda m, ids: m.head((ids == ids[:, :1]).float()), False),
        (lambda m, ids: m.head((ids.flip(1) % 2).float()), False),
    ],
)
def test_integers_beyond_float32s_digits_stay_exact(tmp_path, graph, native):
    model = Model(lambda m, ids: graph(m, ids), head=nn.Linear(3, 4))
    ids = torch.tensor([[0, 1 << 24, (1 << 24) + 1], [1 << 40, (1 << 40) + 1, 3]])
    loaded = load(
        save(tmp_path / "model.pt2", model, {"ids": ids}),
        backend=BackendName.AUTO if not native else BackendName.NATIVE,
    )
    program = loaded.engine.plan.routes[1].program
    try:
        stages = partition(program, [NativeLayers(), eager := EagerBackend(DeviceCopies(CPU))])
        whole = all(backend is not eager and backend.compile(stage) for stage, backend in stages)
    except Unsupported:
        whole = False
    assert whole == native
    assert_close(score(loaded, {"inputs": {"ids": ids.tolist()}})[0]["output"], model(ids))
