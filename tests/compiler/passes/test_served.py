"""What the proof, the guards and the ranges mean for a caller, on one real server."""

import json
import subprocess
import sys
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.exports import Model, assert_close, flat, save, starts
from tests.server.http.gated import HOLD, gated

WIDTH = 4


def one(like):
    return torch.ones(like.shape[0], 1)


# Each gets (rows, WIDTH) values and (rows,) indices.
INDEXERS = {
    "embedding": lambda m, h, i: m.table(i),
    "embedding_bag": lambda m, h, i: m.bag(torch.stack([i, i], 1)),
    "index": lambda m, h, i: h[torch.arange(h.shape[0]), i],
    "index_select": lambda m, h, i: m.table.weight.index_select(0, i.repeat(2)).view(2, -1, WIDTH).sum(0),
    "gather": lambda m, h, i: h.gather(1, i[:, None]),
    "take": lambda m, h, i: m.table.weight[0].take(i),
    "one_hot": lambda m, h, i: F.one_hot(i, WIDTH),
    "scatter": lambda m, h, i: h.scatter(1, i[:, None], 9.0),
    "scatter_add": lambda m, h, i: h.t().clone().scatter_add_(0, i[None], one(h).t()).t(),
    "scatter_reduce": lambda m, h, i: h.scatter_reduce(1, i[:, None], one(h), "amin"),
    "index_put": lambda m, h, i: h.index_put((torch.arange(h.shape[0]), i), one(h)[:, 0]),
}
# These are not proved to keep an index in its own row, so their model runs alone.
LONE_INDEXERS = {
    "index_add": lambda h, i: h.index_add(1, i, h[:, :1].expand(-1, i.shape[0])),
    "index_copy": lambda h, i: h.index_copy(1, i, h[:, :1].expand(-1, i.shape[0])),
    "take_along_dim": lambda h, i: h[:, :1] + torch.arange(WIDTH).take_along_dim(i)[:, None],
    "cross_entropy": lambda h, i: F.cross_entropy(h, i, reduction="none"),
    "index_fill": lambda h, i: h.index_fill(1, i, 9.0),
}


def gate(x):
    return torch.ops.serrate_tests.gate(x)[:, None]


def guarded(m, x, i, divisor, tags_values, tags_offsets):
    """Every index is doubled, so that decoding can't check it."""
    h = gate(x) * torch.arange(WIDTH)
    results = {name: indexer(m, h, i[:, at] * 2) for at, (name, indexer) in enumerate(INDEXERS.items())}
    return results | {"quotient": i[:, 0] // divisor, "tags": m.bag(tags_values * 2, tags_offsets)}


def guarded_alone(m, x, i):
    h = gate(x) * torch.arange(WIDTH)
    return {name: indexer(h, i[:, at] * 2) for at, (name, indexer) in enumerate(LONE_INDEXERS.items())}


def counted(m, x, counts):
    """Its operators fail on a negative count."""
    total = gate(x).repeat_interleave(counts[:, 0], 0).sum() + counts[:, 1].bincount().sum()
    return {"score": x + total + F.cross_entropy(x[:, None].expand(-1, WIDTH), counts[:, 2], reduction="sum")}


def last_item(m, x, history, length):
    return {"score": gate(x) + history.gather(1, length[:, None] - 1)}


def taken_along(m, x, i):
    """Export fixes its batch, so its requests are padded."""
    return {"score": (gate(x) * torch.arange(WIDTH)).take_along_dim(i * 2, 1)}


def columns(m, x, ids, mixed):
    """`mixed` is a float matrix: an id, a plain number, and an id."""
    of_ids = m.small(ids[:, 0]) + m.large(ids[:, 1])
    return {"score": gate(x) + of_ids + m.small(mixed[:, 0].long()) * mixed[:, 1:2] + m.large(mixed.long()[:, 2])}


def scaled(m, x):
    return {"score": m.scale(gate(x))}


def models():
    torch.manual_seed(0)
    scale = Model(lambda _, x: x / x.abs().max())
    tables = {"small": nn.Embedding(7, WIDTH), "large": nn.Embedding(50, WIDTH)}
    return {
        "guarded": Model(guarded, table=nn.Embedding(WIDTH, WIDTH), bag=nn.EmbeddingBag(WIDTH, WIDTH)),
        "guarded_alone": Model(guarded_alone),
        "taken_along": Model(taken_along),
        "counted": Model(counted),
        "last_item": Model(last_item),
        "columns": Model(columns, **tables),
        "modulo": Model(columns, **tables),
        "mixing": Model(scaled, scale=scale),
        "always": Model(scaled, scale=scale),
        "never": Model(scaled, scale=nn.Tanh()),
    }


MODELS = models()
ROWS = {
    "guarded": {"i": [1] * len(INDEXERS), "divisor": 1, "tags": [0, 1]},
    "guarded_alone": {"i": [1] * len(LONE_INDEXERS)},
    "taken_along": {"i": [1]},
    "counted": {"counts": [2, 1, 0]},
    "last_item": {"history": [1.0, 2.0, 3.0], "length": 3},
    **{name: {"ids": [6, 49], "mixed": [6.0, 1e6, 49.5]} for name in ("columns", "modulo")},
}
CONFIGS = {
    "always": 'batching = "always"',
    "never": 'batching = "never"',
    "modulo": '[features.ids]\nout_of_range = "modulo"\n[features.mixed]\nout_of_range = "modulo"',
}


def row(model, x=1.0, **changes):
    return {"x": float(x)} | ROWS.get(model, {}) | changes


def arguments(rows):
    dense = {name: torch.tensor([row[name] for row in rows]) for name in rows[0] if name != "tags"}
    tags = [row["tags"] for row in rows if "tags" in row]
    return dense | ({"tags_values": flat(tags), "tags_offsets": starts(tags)} if tags else {})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in MODELS.items():
        save(folder / f"{name}.pt2", model, arguments([row(name, x) for x in range(1, 4)]))
    for name, text in CONFIGS.items():
        (folder / f"{name}.toml").write_text(text)
    return folder


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with gated(tmp_path_factory.mktemp("gate"), "--target-ms", 60_000, source=folder) as server:
        server.wait_for(lambda: len(server.client.get("/models").json()["models"]) == len(MODELS))
        yield server


def post(server, model, *rows):
    reply = server.client.post(f"/models/{model}/predict", json={"instances": rows})
    return reply.status_code, reply.json()


def together(server, model, *requests):
    """The answers to requests that all wait behind one batch, and the number of batches that they then took."""

    def send(rows):
        connection = stack.enter_context(closing(HTTPConnection("127.0.0.1", server.port, timeout=60)))
        connection.request("POST", f"/models/{model}/predict", json.dumps({"instances": rows}))
        return connection

    def batches():
        return server.metric("serrate_batch_requests_count", model=model)

    before, holds = batches(), server.output.count("holding")
    with ExitStack() as stack:
        server.gate.write_text("shut")
        stack.callback(server.gate.write_text, "open")
        connections = [send([row(model, HOLD)])]
        server.wait_for(lambda: server.output.count("holding") > holds)
        for rows in requests:
            connections.append(send(rows))
            server.wait_for(lambda: server.metric("serrate_queue_depth") == len(connections) - 1)
        server.gate.write_text("open")
        answers = [(reply.status, json.loads(reply.read())) for reply in map(HTTPConnection.getresponse, connections)]
    return answers[1:], batches() - before - 1


def assert_scores(answer, model, rows):
    status, body = answer
    assert status == 200, body
    for name, expected in MODELS[model](**arguments(rows)).items():
        assert_close(body["outputs"][name], expected)


def refusal(answer):
    return answer[0], answer[1].get("code"), answer[1].get("path")


@pytest.mark.parametrize("model", ["mixing", "never"])
def test_requests_run_alone_where_rows_mix_or_the_config_says_so(server, model):
    requests = [[row(model, x) for x in xs] for xs in ([1, 2], [8], [-3, 0.5, 4])]
    answers, batches = together(server, model, *requests)
    assert batches == len(requests)
    for answer, rows in zip(answers, requests, strict=True):
        assert_scores(answer, model, rows)


def test_batching_always_joins_requests_whose_rows_mix(server):
    answers, batches = together(server, "always", [row("always", 2)], [row("always", 8)])
    assert batches == 1
    assert [body["outputs"]["score"] for _, body in answers] == [[[0.25]], [[1]]]


def test_the_listing_has_the_proof_and_the_choice_apart(server):
    pages = {name: server.client.get(f"/models/{name}").json() for name in ("mixing", "always", "never", "guarded")}
    mixing = {"operator": "aten.max", "module": "scale", "known": True}
    assert {name: (page["engine"]["mixing"], page["batch"]["rows_independent"]) for name, page in pages.items()} == {
        "mixing": (mixing, False),
        "always": (mixing, True),
        "never": (None, False),
        "guarded": (None, True),
    }


def test_the_summary_and_inspect_name_the_operator_and_its_module(server, folder):
    words = [
        sys.executable,
        "-m",
        "serrate",
        "inspect",
        folder / "mixing.pt2",
        "--import",
        "tests.server.http.gate_operator",
    ]
    inspected = subprocess.run(words, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[3]).stdout
    summary = server.output.partition("Serving mixing")[2].partition("Serving")[0]
    for text in (summary, inspected):
        assert any("aten.max" in line and "scale" in line for line in text.splitlines()), text


def spoiled(names, name, index):
    return {"i": [index if each == name else 1 for each in names]}


@pytest.mark.parametrize(
    "changes",
    [
        *(pytest.param(spoiled(INDEXERS, name, at), id=f"{name} at {at}") for name in INDEXERS for at in (2, -3)),
        pytest.param({"tags": [1, 1, 2]}, id="list"),
        pytest.param({"divisor": 0}, id="divisor"),
    ],
)
def test_a_derived_index_out_of_range_fails_its_own_request_in_one_run(server, changes):
    before = [row("guarded", 2, tags=[]), row("guarded", 3, i=[0] * len(INDEXERS))]
    culprit, after = [row("guarded", 4), row("guarded", 5, **changes)], [row("guarded", 6, tags=[1])]
    answers, batches = together(server, "guarded", before, culprit, after)
    assert (batches, refusal(answers[1])[:2]) == (1, (422, "id_out_of_range"))
    assert_scores(answers[0], "guarded", before)
    assert_scores(answers[2], "guarded", after)


def test_a_padded_batch_is_guarded_too(server):
    good, bad = [row("taken_along", 2)], [row("taken_along", i=[2])]
    answers, batches = together(server, "taken_along", bad, good)
    assert (batches, refusal(answers[0])[:2]) == (1, (422, "id_out_of_range"))
    assert_scores(answers[1], "taken_along", good)


@pytest.mark.parametrize("name", ["index", "take", "index_put"])
def test_a_negative_index_counts_from_the_end_where_torch_lets_it(server, name):
    rows = [row("guarded", **spoiled(INDEXERS, name, index)) for index in (-1, -2)]
    assert_scores(post(server, "guarded", *rows), "guarded", rows)


@pytest.mark.parametrize("name", LONE_INDEXERS)
def test_a_model_that_runs_alone_is_guarded_too(server, name):
    *bad, good = (
        row("guarded_alone", **spoiled(LONE_INDEXERS, name, at)) for at in (2, -3 if "fill" in name else -1, 0)
    )
    for each in bad:
        assert refusal(post(server, "guarded_alone", each))[:2] == (422, "id_out_of_range")
    assert_scores(post(server, "guarded_alone", good), "guarded_alone", [good])


def test_a_negative_count_is_refused_and_an_ignored_class_is_not(server):
    for counts in ([-1, 1, 0], [1, -1, 0], [1, 1, WIDTH]):
        assert refusal(post(server, "counted", row("counted", counts=counts)))[:2] == (422, "id_out_of_range")
    rows = [row("counted", counts=[0, 0, -100]), row("counted")]
    assert_scores(post(server, "counted", *rows), "counted", rows)


def test_a_length_is_held_to_its_padded_history(server):
    for length in (0, 4, 10**6):
        answer = post(server, "last_item", row("last_item", length=length))
        assert refusal(answer) == (422, "id_out_of_range", "instances[0].length")
    rows = [row("last_item", length=length) for length in (1, 3)]
    assert_scores(post(server, "last_item", *rows), "last_item", rows)


@pytest.mark.parametrize(
    ("changes", "path"),
    [
        ({"ids": [7, 0]}, "ids[0]"),
        ({"ids": [0, 50]}, "ids[1]"),
        ({"ids": [0, -1]}, "ids[1]"),
        ({"mixed": [7.0, 0.0, 0.0]}, "mixed[0]"),
        ({"mixed": [0.0, 0.0, -1.0]}, "mixed[2]"),
    ],
)
def test_each_column_of_ids_is_held_to_its_own_table(server, changes, path):
    answer = post(server, "columns", row("columns"), row("columns", **changes))
    assert refusal(answer) == (422, "id_out_of_range", f"instances[1].{path}")


def test_every_id_that_the_eager_model_takes_is_taken(server):
    rows = [row("columns"), row("columns", ids=[0, 7], mixed=[-0.5, -7.0, 0.0]), row("columns", mixed=[6.9, 52.0, 7.0])]
    assert_scores(post(server, "columns", *rows), "columns", rows)


def test_modulo_is_by_each_columns_own_table_and_leaves_plain_numbers(server):
    answer = post(server, "modulo", row("modulo", ids=[52, 52], mixed=[52.0, 52.0, 52.0]))
    assert_scores(answer, "modulo", [row("modulo", ids=[3, 2], mixed=[3.0, 52.0, 2.0])])
