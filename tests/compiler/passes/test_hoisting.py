import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from serrate.compiler.passes import hoisting
from serrate.core import extension
from serrate.engine.backends.native.buffers import Buffers
from tests.exports import Model, assert_close, flat, loaded, score, starts


def forward(m, age, history_values, history_offsets, item_values, item_offsets):
    pooled = torch.cat([m.bag(history_values, history_offsets), m.bag(item_values, item_offsets)], 1)
    history, item = pooled.split(4, 1)  # as TorchRec's collections do
    user = m.user(torch.cat([history, age], 1)).view(age.shape[0], 2, 2)
    return {"score": m.head(user.flatten(1) * item), "user": user}


def arguments(rows):
    lists = {name: [row[name] for row in rows] for name in ("history", "item")}
    tensors = {
        f"{name}_{part}": make(lists[name]) for name in lists for part, make in [("values", flat), ("offsets", starts)]
    }
    return {"age": torch.tensor([row["age"] for row in rows]), **tensors}


def request(user, candidates, shared=("age", "history")):
    rows = [{"age": [user / 2], "history": [user, 3, 4], "item": [i % 20]} for i in range(candidates)]
    rows = [row | {name: rows[0][name] for name in shared} for row in rows]
    own = [{name: value for name, value in row.items() if name not in shared} for row in rows]
    return {"shared": {name: rows[0][name] for name in shared}, "instances": own}, rows


@pytest.fixture(scope="module")
def eager():
    torch.manual_seed(0)
    user = nn.Sequential(nn.Linear(5, 256), nn.ReLU(), nn.Linear(256, 4))
    return Model(forward, bag=nn.EmbeddingBag(20, 4), user=user, head=nn.Linear(4, 1))


@pytest.fixture(scope="module")
def served(eager, tmp_path_factory):
    return loaded(tmp_path_factory.mktemp("sharing"), eager, arguments(request(1, 5)[1]), backend="eager")


def flops_for(served, eager, *requests):
    """Scores one batch, and compares each answer with the eager model's."""
    with FlopCounterMode(display=False) as counter:
        answers = score(served, *[body for body, _ in requests])
    for answer, (_, rows) in zip(answers, requests, strict=True):
        for name, expected in eager(**arguments(rows)).items():
            assert_close(answer[name], expected)
    return counter.get_total_flops()


TOWER, HEAD = 2 * (5 * 256 + 256 * 4), 2 * 4


def test_a_user_tower_runs_once_for_each_request_in_a_batch(served, eager):
    assert flops_for(served, eager, request(1, 50)) == TOWER + 50 * HEAD
    assert flops_for(served, eager, request(1, 30), request(2, 1), request(7, 19)) == 3 * TOWER + 50 * HEAD


@pytest.mark.parametrize("shared", [("history",), ("age", "item"), ()])
def test_it_runs_for_every_row_if_any_request_varies_one_of_its_features(served, eager, shared):
    assert flops_for(served, eager, request(1, 30), request(2, 20, shared)) == 50 * (TOWER + HEAD)


def test_hoisting_that_disagrees_never_gives_a_score(eager, tmp_path, monkeypatch):
    monkeypatch.setattr(hoisting, "spread", lambda values, dim, owners: values.index_select(dim, owners * 0))
    served = loaded(tmp_path, eager, arguments(request(1, 5)[1]), backend="eager", cache_dir=tmp_path)
    assert "hoist" in {note.step for note in served.report.notes if note.warning}
    assert flops_for(served, eager, request(1, 30), request(2, 20)) == 50 * (TOWER + HEAD)


def attention(m, history, item):
    """With one head, and with two heads of two queries each."""
    seen, candidate = m.items(history), m.items(item)
    one = (seen @ candidate[:, :, None]).transpose(1, 2).softmax(2) @ seen
    heads = seen.view(-1, 7, 2, 10).transpose(1, 2)
    two = nn.functional.scaled_dot_product_attention(m.queries(candidate).view(-1, 2, 2, 10), heads, heads)
    return {"one": one, "two": two}


@pytest.mark.skipif(bool(extension.NO_KERNELS), reason=str(extension.NO_KERNELS))
def test_the_candidates_of_a_request_attend_to_its_history_in_one_product(tmp_path, monkeypatch):
    def ranking(count):
        history, items = torch.randint(30, (7,)), torch.randint(30, (count,))
        body = {"shared": {"history": history.tolist()}, "inputs": {"item": items.tolist()}}
        return body, {"history": history.repeat(count, 1), "item": items}

    torch.manual_seed(0)
    shapes, write = set(), Buffers.shared_product
    monkeypatch.setattr(Buffers, "shared_product", lambda *given: shapes.add(given[2].shape) or write(*given))
    model = Model(attention, items=nn.Embedding(30, 20), queries=nn.Linear(20, 40))
    served = loaded(tmp_path, model, ranking(5)[1], backend="native")
    assert shapes == {(1, 20, 7), (1, 7, 20), (2, 10, 7), (2, 7, 10)}
    requests = [ranking(count) for count in (130, 1, 9, 250)]
    for answer, (_, arguments) in zip(score(served, *[body for body, _ in requests]), requests, strict=True):
        for name, expected in model(**arguments).items():
            assert_close(answer[name], expected, 1e-4)
