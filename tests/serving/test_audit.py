"""Answers are checked against the graph as it was exported."""

import asyncio
import os
import sys
from itertools import count
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from torch import nn

import serrate
from serrate.core.collate import collate
from serrate.core.rows import Column, with_lengths
from serrate.core.settings import Settings
from serrate.core.signature import Shapes, Signature, SparseFeature
from serrate.serving import audit
from serrate.serving.audit import Excerpt, excerpt_of
from serrate.serving.opening import open_here, start_model
from serrate.wire.decode import Decoder
from serrate.wire.request import Limits
from tests import exports
from tests.exports import assert_close
from tests.repository import ramps
from tests.repository.items import shop
from tests.servers import serving
from tests.serving.faulty_route import UNLUCKY

SERRATE = sys.executable, "-m", "serrate"
FLAGS = "--device", "cpu", "--audit-cores", 1, "--poll-seconds", 0.05
LISTS = [[3, 0, 3, 7], [], [0], [49, 1]]
BODY = {"inputs": {"item": [0, 49, 5, 5], "tags": LISTS}}
TENSORS = {
    "item": torch.tensor([0, 49, 5, 5]),
    "tags_values": exports.flat(LISTS),
    "tags_offsets": exports.starts(LISTS),
}


def reads_in_every_way(m, item, tags_values, tags_offsets):
    vectors = m.items(item), m.tags(tags_values, tags_offsets), m.plain[item - 50], m.chosen.index_select(0, item)
    return m.head(torch.cat(vectors, 1))[:, 0]


def model_of(forward):
    torch.manual_seed(0)
    return exports.Model(
        forward,
        items=nn.Embedding(50, 16, padding_idx=5),
        tags=nn.EmbeddingBag(50, 16, mode="mean", padding_idx=3),
        plain=nn.Parameter(torch.randn(50, 16)),
        chosen=nn.Parameter(torch.randn(50, 16)),
        head=nn.Linear(64, 1),
    )


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return exports.save(tmp_path_factory.mktemp("audit") / "model.pt2", model_of(reads_in_every_way), TENSORS)


def rows_of(loaded, body):
    return Decoder(loaded.signature, Limits()).decode_document(body).rows


def answer_of(scores):
    return {"output": Column(scores.detach().numpy())}


def test_the_eager_scores_agree_and_one_that_is_off_does_not(archive):
    loaded, eager = exports.load(archive), model_of(reads_in_every_way)(**TENSORS)
    auditor, rows = loaded.opened.auditor(), rows_of(loaded, BODY)
    assert auditor.check(rows, answer_of(eager), []) is None
    found = auditor.check(rows, answer_of(eager + torch.tensor([0, 0, 0.01, 0])), [])
    assert (found.outputs, found.largest_difference) == (["output"], pytest.approx(0.01, rel=0.01))


@pytest.mark.parametrize("dtype", ["fp16", "int8", "int4"])
def test_smaller_tables_are_audited_as_they_are_held(archive, dtype):
    loaded = exports.load(archive, table_dtype=dtype)
    auditor, rows = loaded.opened.auditor(), rows_of(loaded, BODY)
    served = collate([rows], loaded.signature).score_one(loaded.engine)
    assert auditor.check(rows, served, []) is None
    if dtype != "fp16":  # which is within its own rounding of the eager model
        assert auditor.check(rows, answer_of(model_of(reads_in_every_way)(**TENSORS)), [])


def test_a_table_is_stored_once(tmp_path):
    table = nn.Embedding(20_000, 16)
    model = exports.Model(lambda m, item: m.table(item).sum(1), table=table)
    opened = exports.loaded(tmp_path, model, {"item": torch.arange(4)}).opened
    assert opened.auditor()
    assert table.weight.nbytes < len(opened.entry.memory) < 1.1 * table.weight.nbytes


@pytest.mark.parametrize("count", [1, 3])
def test_rows_are_padded_for_an_export_of_a_fixed_size(tmp_path, count):
    model = model_of(lambda m, item: m.items(item).view(4, 16).sum(1))
    loaded = exports.loaded(tmp_path, model, {"item": torch.arange(4)}, dynamic=False)
    rows, eager = rows_of(loaded, {"inputs": {"item": list(range(count))}}), model(torch.arange(4))[:count]
    assert loaded.opened.auditor().check(rows, answer_of(eager), []) is None
    assert loaded.opened.auditor().check(rows, answer_of(eager + 1), [])


def test_rows_that_see_each_other_are_audited_together_unless_they_are_batched_regardless(tmp_path):
    model, item = model_of(lambda m, item: m.items(item).sum(1).softmax(0)), torch.arange(50)
    loaded = exports.loaded(tmp_path, model, {"item": item})
    rows, scores, *_ = excerpt_of(
        rows_of(loaded, {"inputs": {"item": item.tolist()}}), answer_of(model(item)), "", loaded.signature
    )
    assert len(rows) == 50 > audit.EXCERPT_ROWS
    assert loaded.opened.auditor().check(rows, scores, []) is None
    assert exports.load(tmp_path / "model.pt2", batching="always").opened.auditor() is None


def test_what_may_rightly_differ_is_not_audited(archive, tmp_path):
    assert exports.load(archive, precision="int8").opened.auditor() is None
    model = model_of(lambda m, item: m.items(item) @ m.items.weight.mean(0))
    assert exports.loaded(tmp_path, model, {"item": torch.arange(4)}).opened.auditor()
    assert exports.load(tmp_path / "model.pt2", table_dtype="int8").opened.auditor() is None


def test_an_imported_operator_is_never_run_a_second_time(tmp_path):
    from tests.server.http import gate_operator

    model = exports.Model(lambda m, x: torch.ops.serrate_tests.gate(x))
    loaded = exports.loaded(tmp_path, model, {"x": torch.ones(4)}, import_=(gate_operator.__name__,))
    assert loaded.opened.auditor() is None


def test_an_excerpt_is_a_few_rows_with_their_own_scores():
    signature = Signature((SparseFeature("ids"),), (), shapes=Shapes(rows_independent=True))
    lengths = np.arange(100)[:, None]
    scores = {"length": Column(lengths[:, 0]), "each": Column(lengths[:, 0].repeat(lengths[:, 0]), lengths[:, 0])}
    rows, own, *_ = excerpt_of(with_lengths(signature, lengths), scores, "", signature)
    assert len(rows) == audit.EXCERPT_ROWS
    assert own["length"].values.tolist() == rows.lengths[rows.index[:, 0]].tolist()
    assert own["each"].values.tolist() == own["length"].values.repeat(own["each"].lengths).tolist()
    for length, fitting in ((audit.MAX_IDS // 2, 2), (audit.MAX_IDS + 1, None)):
        found = excerpt_of(with_lengths(signature, np.full((3, 1), length)), {}, "", signature)
        assert (found and len(found.rows)) == fitting


def test_an_answer_is_judged_by_its_own_revision_or_not_at_all(tmp_path):
    ramps.put(tmp_path, {"model.pt2": ramps.archive(), "deltas/1.safetensors": ramps.delta({3: 30})})
    opened = open_here(tmp_path / "model.pt2", Settings(device="cpu"))
    model, revision = start_model(opened), opened.info.revision
    rows = rows_of(opened.loaded, {"inputs": {"item": [3, 4], "tags": [[], [1]]}})

    def outcome(scores, revision):
        return asyncio.run(model.audits.audit(Excerpt(rows, answer_of(torch.tensor(scores)), revision))).outcome

    assert outcome([30.0, 1004], revision) == "agreed"
    assert outcome([3.0, 1004], revision) == "disagreed"
    assert outcome([3.0, 1004], "the one before") == "skipped"
    model.close()


def audits(server, outcome):
    return server.metric("serrate_audits_total", outcome=outcome)


def ask_until(server, body, outcome, more, check=lambda outputs: None):
    """Each request has a new connection, so workers take turns."""
    wanted = audits(server, outcome) + more

    def ask():
        for _ in range(8):
            reply = server.client.post("/predict", json=body, headers={"connection": "close"})
            check(reply.raise_for_status().json()["outputs"])
        return audits(server, outcome) >= wanted

    server.wait_for(ask)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["whole", "split"])
def test_a_fault_in_a_route_is_counted_and_logged_without_the_callers_data(tmp_path, layout):
    torch.manual_seed(0)
    model = exports.Model(lambda m, item: m.table(item % 50).sum(1), table=nn.Embedding(50, 4))
    archive = exports.save(tmp_path / "faulty.pt2", model, {"item": torch.arange(4)})
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    flags = *FLAGS, "--layout", layout, "--workers", 1, "--import", "faulty_route"
    with serving(archive, *flags, command=SERRATE, env={"PYTHONPATH": path}) as server:
        ask_until(server, {"inputs": {"item": [1, 2]}}, "agreed", 2)
        assert audits(server, "disagreed") == 0
        wrong = model(torch.tensor([1, UNLUCKY])) + torch.tensor([0, 1])
        body = {"inputs": {"item": [1, UNLUCKY]}}
        ask_until(server, body, "disagreed", 1, lambda outputs: assert_close(outputs["output"], wrong))
        (line, *_) = [line for line in server.output.splitlines() if " ERROR " in line]
        assert "model='faulty'" in line
        assert "outputs=['output']" in line
        assert str(UNLUCKY) not in server.output


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["whole", "split"])
def test_no_audit_disagrees_with_items_shared_features_and_deltas_that_keep_coming(tmp_path, layout):
    module, folder, numbers = shop.model(), tmp_path / "models/shop/1", count(1)
    example = shop.tensors([shop.USER | item for item in shop.ITEMS[:5]])
    shop.write_shop(serrate.export(module, example, tmp_path / "shop.pt2"), folder)
    body = {"shared": shop.USER, "inputs": {"item": [item["item"] for item in shop.ITEMS]}}

    def serves_the_module():
        answers = [httpx.post(f"{server.url}/predict", json=body, trust_env=False).json() for _ in range(4)]
        expected = shop.eager(module=module)["head"]
        return all(np.allclose(answer["outputs"]["head"], expected, atol=1e-5) for answer in answers)

    with serving(tmp_path / "models", *FLAGS, "--layout", layout, "--workers", 2, command=SERRATE) as server:
        for _ in range(3):
            server.wait_for(serves_the_module)
            ask_until(server, body, "agreed", 4)
            ids, tables = torch.tensor([0, 2, 3, 6]), {}
            for name in ("history", "items", "tags"):
                getattr(module, name).weight.data[ids] = rows = torch.randn(4, 16)
                tables[f"{name}.weight"] = ids, rows
            delta = serrate.export_delta(tmp_path / "delta", tables, base=folder / "model.pt2")
            ramps.put(folder, {f"deltas/{next(numbers)}.safetensors": delta})
        assert (audits(server, "disagreed"), audits(server, "failed")) == (0, 0)
