"""The passes that rewrite arithmetic: each leaves less to do, and the eager model's scores."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from serrate.core.rows import FlaggedRows
from serrate.graph.nodes import INPUT, calls, operator_of
from tests.exports import Model, assert_close, loaded, score

pytestmark = pytest.mark.slow

ROWS, LENGTH, WIDTH = 12, 6, 32


class Served:
    def __init__(self, tmp_path, eager, example, dynamic=True):
        self.eager, self.model = eager, loaded(tmp_path, eager, example, dynamic, backend="eager")
        assert not [note.text for note in self.model.report.notes if note.warning]
        self.graph = self.model.engine.plan.routes[1].program.graph
        self.operators = [operator_of(node).removeprefix("aten.") for node in calls(self.graph)]

    def flops(self, *requests, shared=()):
        """Scores one batch, in which each request's first row gives its `shared` features, as eager does."""
        bodies = [
            {
                "shared": {name: each[name][0].tolist() for name in shared},
                "inputs": {name: values.tolist() for name, values in each.items() if name not in shared},
            }
            for each in requests
        ]
        with FlopCounterMode(display=False) as counter:
            answers = score(self.model, *bodies)
        for answer, each in zip(answers, requests, strict=True):
            whole = each | {name: each[name][:1].expand_as(each[name]) for name in shared}
            assert_close(answer["output"], self.eager(**whole))
        return counter.get_total_flops()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def ranking(rows=ROWS, length=LENGTH):
    return {"history": torch.randint(20, (rows, length)), "item": torch.randint(20, (rows,))}


def batch_norm(channels):
    norm = nn.BatchNorm1d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return norm


def test_features_of_one_number_are_one_input_for_each_run(tmp_path):
    def forward(m, a, b, c, d, e, f):
        counts = torch.stack([b.float(), d.float()], 1)
        numbers = torch.cat([c[:, None], a[:, None], counts, a[:, None].exp()], 1)
        vectors = torch.cat([m.first(e.view(-1, 1, 1)), m.second(f.view(-1, 1, 1))], 1)
        return m.head(numbers) + vectors.sum(1)

    example = {name: torch.randint(-9, 9, (ROWS,)) if name in "bd" else torch.randn(ROWS) for name in "abcdef"}
    eager = Model(forward, head=nn.Linear(5, 3), first=nn.Linear(1, 3), second=nn.Linear(1, 3, bias=False))
    served = Served(tmp_path, eager, example)
    served.flops(example, example)
    inputs = [node.meta[INPUT].features for node in served.graph.nodes if INPUT in node.meta]
    assert sorted(inputs) == [(0,), (1, 3), (2, 0), (4, 5)]
    assert served.operators.count("linear") == 1


def test_a_batch_norm_and_constant_scales_fold_into_the_layer(tmp_path):
    eager = Model(lambda m, x: (3 * m.norm(m.layer(x)) - 1) / 2, layer=nn.Linear(4, 5), norm=batch_norm(5))
    served = Served(tmp_path, eager, example := {"x": torch.randn(ROWS, 4)})
    served.flops(example)
    assert served.operators == ["linear"]


def test_a_batch_norm_along_another_dimension_than_the_layers_stays(tmp_path):
    eager = Model(lambda m, x: m.norm(m.layer(x)), layer=nn.Linear(4, 5), norm=batch_norm(5))
    served = Served(tmp_path, eager, example := {"x": torch.randn(ROWS, 5, 4)})
    served.flops(example)
    assert served.operators == ["linear", "batch_norm"]


def test_a_weight_times_columns_is_a_linear_layer(tmp_path):
    def forward(m, x):
        return (m.up @ (m.down @ x.unsqueeze(2)).tanh() + m.bias).squeeze(2)

    weights = {"down": (3, 4), "up": (4, 3), "bias": (4, 1)}
    eager = Model(forward, **{name: nn.Parameter(torch.randn(shape)) for name, shape in weights.items()})
    served = Served(tmp_path, eager, example := {"x": torch.randn(ROWS, 4)})
    served.flops(example)
    assert served.operators == ["linear", "tanh", "linear"]


def test_what_is_alike_in_every_row_is_computed_once(tmp_path):
    def forward(m, history, item):
        positions = m.layer(m.positions(torch.arange(LENGTH).expand_as(history)))
        return torch.cat([m.table(history) + positions, positions], 1).sum(1) * m.table(item)

    eager = Model(forward, table=nn.Embedding(20, 4), positions=nn.Embedding(LENGTH, 4), layer=nn.Linear(4, 4))
    served = Served(tmp_path, eager, ranking())
    assert served.flops(ranking(), ranking(1)) == 0
    assert "guard" not in served.operators


def test_like_terms_are_collected(tmp_path):
    def dice(m, x):
        centred = x - x.mean(1, keepdim=True)
        gate = (centred / (centred**2 + 0.1).sum(1, keepdim=True).sqrt()).sigmoid()
        return gate * x + (1 - gate) * m.alpha * x

    served = Served(tmp_path, Model(dice, alpha=nn.Parameter(torch.randn(4))), example := {"x": torch.randn(ROWS, 4)})
    served.flops(example)
    assert served.operators[2:] == ["pow", "sum", "add", "sqrt", "div", "sigmoid", "mul", "add", "mul"]


def attention_unit(m, history, item):
    history, item = m.table(history), m.table(item)[:, None].expand(-1, LENGTH, -1)
    joined = torch.cat([item, history, item - history, item * history], -1)
    return (m.layer(joined.view(-1, 4 * WIDTH)).view(-1, LENGTH, 8).relu().sum(2, keepdim=True) * history).sum(1)


def test_a_layer_over_a_concatenation_takes_each_part_only_as_often_as_it_varies(tmp_path):
    eager = Model(attention_unit, table=nn.Embedding(20, WIDTH), layer=nn.Linear(4 * WIDTH, 8))
    nn.init.normal_(eager.table.weight, std=0.3)
    served, part = Served(tmp_path, eager, ranking()), 2 * WIDTH * 8
    assert served.flops(ranking()) == ROWS * (1 + 2 * LENGTH) * part
    assert served.flops(ranking(), ranking(), shared=["history"]) == 2 * (ROWS * (1 + LENGTH) + LENGTH) * part


def encoder():
    return nn.TransformerEncoderLayer(WIDTH, 2, 256, batch_first=True)


FEED_FORWARD = 2 * 2 * WIDTH * 256


@pytest.mark.parametrize("taken", [-1, 2, slice(1, 3)])
def test_only_the_positions_that_are_read_are_computed(tmp_path, taken):
    def forward(m, history, item):
        sequence = torch.cat([m.table(history), m.table(item)[:, None]], 1) + m.positions
        padding = torch.cat([history == 0, item[:, None] < 0], 1)
        return m.encoder(sequence, src_key_padding_mask=padding)[:, taken]

    positions = nn.Parameter(torch.randn(LENGTH + 1, WIDTH))
    served = Served(
        tmp_path, Model(forward, table=nn.Embedding(20, WIDTH), encoder=encoder(), positions=positions), ranking()
    )
    alone = served.flops(ranking(), ranking())
    assert alone < 2 * ROWS * 4 * FEED_FORWARD
    assert served.flops(ranking(), ranking(), shared=["history"]) < 0.8 * alone


@pytest.mark.parametrize(
    "read",
    [
        lambda x, last: x[torch.arange(x.shape[0]), last - 3],
        lambda x, last: x.gather(1, last.view(-1, 1, 1).expand(-1, 1, WIDTH)),
    ],
    ids=["index", "gather"],
)
def test_only_each_rows_own_position_is_computed(tmp_path, read):
    def forward(m, history, item):
        return read(m.encoder(m.table(history), m.future), item % LENGTH)

    future = nn.Parameter(torch.randn(LENGTH, LENGTH) + nn.Transformer.generate_square_subsequent_mask(LENGTH))
    served = Served(
        tmp_path, Model(forward, table=nn.Embedding(20, WIDTH), encoder=encoder(), future=future), ranking()
    )
    assert served.flops(ranking(), ranking()) < 2 * ROWS * 3 * FEED_FORWARD


def test_positions_that_meet_are_all_computed(tmp_path):
    def forward(m, x):
        hidden = m.layer(x)
        return (hidden @ hidden).cumsum(1)[:, 2] + (x @ x)[:, 1] + m.other(x).softmax(1)[:, 0]

    eager = Model(forward, layer=nn.Linear(5, 5), other=nn.Linear(5, 5))
    Served(tmp_path, eager, example := {"x": torch.randn(ROWS, 5, 5)}).flops(example)


def test_a_shared_history_of_any_width_is_encoded_once(tmp_path):
    def forward(m, history, item):
        return (m.layer(m.table(history)).relu().mean(1) * m.table(item)).sum(1)

    rows = torch.export.Dim("rows")
    dynamic = {"history": {0: rows, 1: torch.export.Dim("width")}, "item": {0: rows}}
    eager = Model(forward, table=nn.Embedding(20, 4), layer=nn.Linear(4, 4))
    served = Served(tmp_path, eager, ranking(), dynamic)
    for length in (2, 9):
        assert served.flops(ranking(length=length), ranking(length=length), shared=["history"]) == 2 * length * 32


def test_a_shared_index_out_of_range_flags_its_own_request_alone(tmp_path):
    def forward(m, history, item):
        return m.layer(m.table(history * history)).sum(1) * m.table(item)

    example = {"history": torch.randint(4, (ROWS, LENGTH)), "item": torch.randint(20, (ROWS,))}
    served = Served(tmp_path, Model(forward, table=nn.Embedding(20, 4), layer=nn.Linear(4, 4)), example)
    assert served.flops(example, shared=["history"]) == LENGTH * 32
    with pytest.raises(FlaggedRows) as flagged:
        served.flops(example, example | {"history": example["history"] + 5}, shared=["history"])
    assert set(flagged.value.causes) == set(range(ROWS, 2 * ROWS))
