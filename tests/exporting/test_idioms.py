"""Ways of writing a model that torch.export alone can't trace, or that used to cost it its batching."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import serrate
from serrate.core.rows import FlaggedRows
from serrate.core.signature import IdRange
from serrate.exporting import ExportError
from tests.exports import Model, assert_close, load, score

HISTORY = torch.tensor([[3, 1, 4, 1], [5, 9, 0, 0], [2, 0, 0, 0], [6, 5, 3, 0]])
LENGTH = torch.tensor([4, 2, 1, 3])


def served_in_batches(tmp_path, model, **inputs):
    """Exports on the first row, and compares the scores of all, sent as a request each, with the model's."""
    path = serrate.export(model, {name: each[:1] for name, each in inputs.items()}, tmp_path / "model.pt2")
    served = load(path, backend="eager")
    assert served.signature.shapes.rows_independent
    assert not [note for note in served.report.notes if note.warning]
    rows = [{name: each[at : at + 1] for name, each in inputs.items()} for at in range(len(HISTORY))]
    answers = score(served, *({"inputs": {name: each.tolist() for name, each in row.items()}} for row in rows))
    for row, answer in zip(rows, answers, strict=True):
        with torch.no_grad():
            assert_close(answer["output"], model(**row))
    return served


@pytest.mark.slow
def test_a_stock_encoder_with_a_causal_mask(tmp_path):
    def forward(m, history):
        future = history.new_ones(4, 4, dtype=torch.bool).triu(1)
        return m.encoder(m.encoder(m.items(history), mask=m.future), mask=future)[:, 1]

    model = Model(
        forward,
        items=nn.Embedding(10, 4),
        encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1),
        future=nn.Buffer(nn.Transformer.generate_square_subsequent_mask(4)),
    )
    served_in_batches(tmp_path, model, history=HISTORY)


@pytest.mark.slow
def test_made_up_rows_that_the_model_scores_as_nan_do_not_count(tmp_path):
    """Under both masks, a row that begins with padding has a position that may see nothing."""
    model = Model(
        lambda m, history: m.encoder(m.items(history), m.future, history == 0)[:, 0],
        items=nn.Embedding(10, 4),
        encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2),
        future=torch.ones(4, 4, dtype=torch.bool).triu(1),
    )
    served_in_batches(tmp_path, model, history=HISTORY)


def test_python_may_ask_about_constants(tmp_path):
    def forward(m, x):
        switches = torch.zeros(2)
        switches[1:].add_(m.scale.abs().sum())
        parts = [x[:, at] * (2 if wanted else 3) for at, wanted in enumerate(m.plain)]
        parts += [x[:, at] for at in m.columns.tolist()]
        parts += [x[:, 0] + (1 if switch > 0 else -1) for switch in switches]
        parts += [x[:, : int(m.columns.max())].sum(1) * m.scale.item()]
        return torch.stack(parts, 1) * (1 if torch.equal(m.columns, torch.tensor([3, 1])) else 0)

    members = {"plain": torch.tensor([True, False]), "columns": nn.Buffer(torch.tensor([3, 1]))}
    served_in_batches(tmp_path, Model(forward, scale=nn.Parameter(torch.tensor([0.5])), **members), x=HISTORY.float())


def written_from_the_request(m, x):
    seen = torch.zeros(2)
    seen[:1].add_(x.sum())
    return x if seen.sum() > -100 else -x


def counted(m, x):
    early = bool(m.calls < 1000)
    m.calls.add_(1)
    return x * early


@pytest.mark.parametrize(
    "forward",
    [
        written_from_the_request,
        counted,
        lambda m, x: x if torch.rand(1) < 2 else -x,
        lambda m, x: x if torch.ones(x.shape[0]).sum() < 1000 else -x,
        lambda m, x: x if m.items.weight.sum() < 1000 else -x,
    ],
    ids=["the request", "a counter", "chance", "the number of rows", "a table"],
)
def test_what_may_change_is_no_constant(forward, tmp_path, capfd):
    model = Model(forward, calls=nn.Buffer(torch.zeros(1)), items=nn.Embedding(3, 2))
    with pytest.raises(ExportError, match="Python code depends on"):
        serrate.export(model, torch.ones(2, 2), tmp_path / "model.pt2")
    assert not capfd.readouterr().err


def test_a_number_read_from_a_plain_table_is_not_frozen_beside_rows_that_may_change(tmp_path):
    model = Model(
        lambda m, item: nn.functional.embedding(item, m.table).sum(1) / m.table.abs().max().item(),
        table=nn.Parameter(torch.randn(20, 4)),
    )
    served = load(serrate.export(model, torch.arange(3), tmp_path / "model.pt2"))
    assert [bool(table.frozen) for table in served.report.tables] == [True]


LAYERS = {
    "GRU": lambda: nn.GRU(3, 5),
    "deep GRU both ways": lambda: nn.GRU(3, 5, 2, bidirectional=True, batch_first=True),
    "deep LSTM both ways": lambda: nn.LSTM(3, 5, 2, bidirectional=True),
    "projected LSTM": lambda: nn.LSTM(3, 5, proj_size=2, bias=False),
    "RNN": lambda: nn.RNN(3, 5, nonlinearity="relu"),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_over_a_packed_sequence(name, tmp_path):
    def forward(m, history, length):
        packed = pack_padded_sequence(m.items(history).transpose(0, 1), length.cpu())
        steps, states = m.layer(packed, m.layer(packed)[1])
        steps, lengths = pad_packed_sequence(steps, padding_value=-1, total_length=5)
        parts = [steps, *(states if isinstance(states, tuple) else [states])]
        return torch.cat([part.transpose(0, 1).flatten(1) for part in parts], 1) / lengths[:, None]

    model = Model(forward, items=nn.Embedding(10, 3), layer=LAYERS[name]())
    served = served_in_batches(tmp_path, model, history=HISTORY, length=LENGTH)
    assert served.signature.features["length"].ranges == (IdRange(1, 4),)
    with pytest.raises(RuntimeError):  # torch is as it was, and wants the longest row first
        model(HISTORY, LENGTH)


def recurrent(read):
    def forward(m, history):
        lengths = (history != 0).sum(1).tolist()
        return read(m.layer(pack_padded_sequence(m.items(history), lengths, True, enforce_sorted=False))[0])

    return Model(forward, items=nn.Embedding(10, 3), layer=nn.GRU(3, 5))


def test_padding_to_the_longest_row_serves_unless_the_scores_depend_on_it(tmp_path):
    served_in_batches(tmp_path, recurrent(lambda steps: pad_packed_sequence(steps)[0].sum(0)), history=HISTORY)
    with pytest.raises(ExportError, match="total_length"):
        serrate.export(recurrent(lambda steps: pad_packed_sequence(steps)[0].mean(0)), HISTORY, tmp_path / "mean.pt2")


def looping(read):
    """Runs a cell over a packed sequence's parts. `read` gets the packed states, and the sum of each row's."""

    def forward(m, history, length):
        packed = pack_padded_sequence(m.items(history), length, batch_first=True, enforce_sorted=False)
        assert isinstance(packed, PackedSequence)
        data, sizes, order, back = packed
        state, states, done = data.new_zeros(int(sizes[0]), 5), torch.zeros(data.shape[0], 5), 0
        total = torch.zeros_like(state)
        for size in sizes:
            state = m.cell(data[done : done + size], state[:size])
            states[done : done + size] = state
            total[:size] += state
            done = done + size
        return read(PackedSequence(states, sizes, order, back), total[back])

    return Model(forward, items=nn.Embedding(10, 3), cell=nn.GRUCell(3, 5))


def test_a_loop_over_the_parts_of_a_packed_sequence(tmp_path):
    model = looping(lambda states, _: pad_packed_sequence(states, batch_first=True, total_length=4)[0])
    served = served_in_batches(tmp_path, model, history=HISTORY, length=LENGTH)
    assert served.signature.features["length"].ranges == (IdRange(1, 4),)


def test_a_loop_whose_result_would_include_the_padding_is_refused(tmp_path):
    with pytest.raises(ExportError, match="reads a packed sequence's parts"):
        serrate.export(looping(lambda _, total: total), (HISTORY[:1], LENGTH[:1]), tmp_path / "model.pt2")


def test_a_mask_that_picks_one_step_of_each_row(tmp_path):
    def forward(m, history):
        steps = m.items(history)
        last = torch.arange(4) == (history != 0).sum(1, keepdim=True) - 1
        return torch.cat([steps[last], steps[:, 0]], 1)

    served = served_in_batches(tmp_path, Model(forward, items=nn.Embedding(10, 3)), history=HISTORY)
    with pytest.raises(FlaggedRows, match="out of range"):
        score(served, {"inputs": {"history": [[0, 0, 0, 0]]}})


def test_a_mask_may_pick_any_number_of_steps_to_write_back(tmp_path):
    def forward(m, history):
        steps = m.items(history)
        steps[history > 2] = steps[history > 2].tanh()
        return steps

    served_in_batches(tmp_path, Model(forward, items=nn.Embedding(10, 3)), history=HISTORY)


def test_a_tensor_may_be_read_through_its_data(tmp_path):
    model = Model(lambda m, history: m.items(history) * history.data.ne(0)[..., None], items=nn.Embedding(10, 3))
    served_in_batches(tmp_path, model, history=HISTORY)


def twice(x):
    column = x[:, 0]
    column.add_(1)
    x.mul_(2)
    x[:, 1] = column


WRITES = {
    "diagonal": lambda x: torch.diagonal(x, dim1=1, dim2=2).zero_(),
    "another diagonal": lambda x: x.diagonal(1, 2, 1).mul_(3),
    "a part of a diagonal": lambda x: x.diagonal(0, -2, -1)[:, 1:].copy_(x[:, 0, 1:] * 2),
    "unbind": lambda x: x.unbind(1)[2].neg_(),
    "chunk": lambda x: x.chunk(3, 2)[1].add_(1),
    "split": lambda x: x.split([1, 3], -1)[1][:, 0].zero_(),
    "movedim": lambda x: x.movedim(0, 2)[1].zero_(),
    "mT": lambda x: x.mT[:, 1].zero_(),
    "narrow from the end": lambda x: x.narrow(1, -2, 2).zero_(),
    "flatten": lambda x: x.flatten(1)[:, ::5].zero_(),
    "fill_diagonal_": lambda x: x.mul_(torch.ones(4, 4).fill_diagonal_(0)),
    "a view that is read after a second write": twice,
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_through_a_view(name, tmp_path):
    def forward(m, history):
        vectors = m.items(history)
        WRITES[name](vectors)
        return vectors

    assert (
        served_in_batches(tmp_path, Model(forward, items=nn.Embedding(10, 4)), history=HISTORY).report.path == "fused"
    )


def test_the_report_blames_the_write_that_stays(tmp_path):
    def forward(m, x):
        y = (x * 2).add_(1)
        y.unfold(1, 1, 2).neg_()
        return y

    served = load(serrate.export(Model(forward), torch.ones(2, 4), tmp_path / "model.pt2"), backend="eager")
    assert served.report.mixing.operator == "aten.neg_"


@pytest.mark.parametrize("scale", [None, 2])
def test_a_large_table_that_is_built_on_every_call_is_fused(scale, tmp_path):
    def forward(m, history):
        table = m.items(torch.arange(m.items.num_embeddings))
        return (table * scale if scale else table)[history].sum(1)

    served = served_in_batches(tmp_path, Model(forward, items=nn.Embedding(2**17 + 1, 32)), history=HISTORY)
    assert served.report.path == "fused"
    assert scale or [table.name for table in served.report.tables] == ["items.weight"]


def test_items_that_tie_may_come_in_either_order(tmp_path):
    items = nn.Embedding(203, 32)
    items.weight.data[101:] = items.weight.data[:102].clone()

    def rate(history):
        return items(history).mean(1) @ items.weight.T

    model = Model(lambda m, history: (m.items(history).mean(1) @ m.items.weight.T).topk(200).indices, items=items)
    served = load(serrate.export(model, HISTORY, tmp_path / "model.pt2"), backend="eager")
    (answer,) = score(served, {"inputs": {"history": HISTORY.tolist()}})
    assert_close(rate(HISTORY).gather(1, torch.tensor(answer["output"])).detach(), rate(HISTORY).topk(200).values)
