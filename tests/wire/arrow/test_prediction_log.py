import random
import shutil
import subprocess
import sys

import msgpack
import numpy as np
import pyarrow.parquet as pq
import pytest

from serrate.cli.predict.command import score_file
from serrate.core.rows import Column
from serrate.core.rules import FeatureRules
from serrate.core.settings import Settings
from serrate.core.signature import DenseFeature, Signature
from serrate.serving.local import open_local
from serrate.wire.arrow.log_files import Record, log_table, write_log
from serrate.wire.arrow.requests import decode_table
from serrate.wire.decode import Decoder
from serrate.wire.document import read_document
from serrate.wire.request import Encoding, Limits
from tests import exports
from tests.exports import assert_close
from tests.repository.items import shop
from tests.servers import serving
from tests.wire.arrow.ranker import ROWS, eager
from tests.wire.spellings import Speller, meaning, packed, random_case

SERRATE = sys.executable, "-m", "serrate"  # this environment has the extra


@pytest.mark.parametrize("encoding", Encoding)
def test_every_spelling_is_logged_as_rows_that_decode_to_the_same(encoding):
    for seed in range(150):
        rng = random.Random(seed)
        signature, rows, shared = random_case(rng)
        decoder = Decoder(signature, Limits())
        document = Speller(rng, signature, encoding, rare=seed % 2).request(rows, shared)
        record = Record(0, "", "", read_document(document, decoder.spec), None, {"y": Column(np.ones(len(rows)))})
        features = log_table("m", "1", signature, {}, [record]).select(["features"]).flatten()
        features = features.rename_columns([name.removeprefix("features.") for name in features.column_names])
        assert meaning(decode_table(decoder, features).rows, signature) == rows, seed


@pytest.mark.slow
def test_a_log_that_is_scored_again_gives_the_logged_scores(ranker, tmp_path):
    unsigned = ROWS[0] | {"user": 2**64 - 1}
    columns = {"user": packed([2**64 - 1], "uint64"), "tags": {"values": [1, 2], "lengths": [2]}}
    tensors = [("user", "INT64", [7]), ("country", "BYTES", ["007"]), ("size", "FP32", [[0.5, 0]])]
    tensors = [{"name": name, "datatype": kind, "shape": np.shape(data), "data": data} for name, kind, data in tensors]
    with serving(ranker, "--prediction-log", tmp_path / "log", "--prediction-log-share", 1, command=SERRATE) as server:
        post, shared = server.client.post, {name: unsigned[name] for name in ("country", "price", "size")}
        revision = post("/predict", json={"instances": ROWS}, headers={"x-request-id": "rows"}).headers[
            "x-model-revision"
        ]
        post("/predict", content=msgpack.packb({"shared": shared, "inputs": columns}))
        post("/v2/models/ranker/infer", json={"inputs": tensors})
        assert post("/predict", json={"instances": [{}]}).status_code == 422
    logged = [row for path in sorted((tmp_path / "log").rglob("*.parquet")) for row in pq.read_table(path).to_pylist()]
    named = [row for row in logged if row["request_id"] == "rows"]
    assert [(row["model"], row["version"], row["row"]) for row in named] == [("ranker", "1", at) for at in range(4)]
    assert {row["revision"] for row in logged} == {revision}
    sent = [row["features"] for row in logged]
    assert sorted(map(str, sent)) == sorted(
        str({n: row[n] for n in sent[0]}) for row in [*ROWS, unsigned, ROWS[1] | {"tags": None}]
    )

    subprocess.run([*SERRATE, "predict", ranker, tmp_path / "log", "-o", tmp_path / "again.parquet"], check=True)
    again = pq.read_table(tmp_path / "again.parquet")["click"].to_pylist()
    assert_close(again, [row["outputs"]["click"] for row in logged])
    assert_close(again, eager([row | {"tags": row["tags"] or []} for row in sent])["click"])


@pytest.mark.slow
def test_a_disk_that_takes_nothing_drops_records_and_counts_them(ranker, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import serrate.serving.prediction_log as log; log.FILE_SECONDS = 0")
    flags, env = (
        ("--prediction-log", tmp_path / "log", "--prediction-log-share", 1),
        {"PYTHONPATH": ":".join([str(tmp_path), *sys.path])},
    )
    with serving(ranker, *flags, command=SERRATE, env=env) as server:
        shutil.rmtree(tmp_path / "log")
        (tmp_path / "log").write_text("no folder")
        server.predict({"instances": ROWS})
        server.wait_for(lambda: server.metric("serrate_prediction_log_rows_total", outcome="dropped") == 4)
        (tmp_path / "log").unlink()
        server.predict({"instances": ROWS[:1]})
        server.wait_for(lambda: server.metric("serrate_prediction_log_rows_total", outcome="written") == 1)


def test_junk_in_the_part_of_a_list_that_is_cut_off_is_logged_as_null():
    signature = Signature((), (DenseFeature("ids", (2,), "int64", 9), DenseFeature("words", (2,), "int64", 9)))
    rules = {"ids": FeatureRules(pad="left", keep="last"), "words": FeatureRules(pad="left", keep="last", hash="xxh64")}
    junk = ["deleted", {}, [1], 1.5, 2**70]
    row = {"ids": [*junk, 1, "2"], "words": [7, "\ud800", "a", "b"]}
    decoder = Decoder(signature, Limits(), rules)
    decoder.decode_objects(document := {"instances": [row]})
    record = Record(0, "", "", read_document(document, decoder.spec), None, {"y": Column(np.ones(1))})
    (logged,) = log_table("m", "1", signature, rules, [record])["features"].to_pylist()
    assert logged == {"ids": [*[None] * len(junk), 1, 2], "words": [None, None, "a", "b"]}


@pytest.mark.slow
def test_a_killed_server_leaves_a_log_that_gives_its_scores_after_the_items_have_changed(tmp_path):
    archive = exports.save(tmp_path / "shop.pt2", shop.model(), shop.tensors([shop.USER | item for item in shop.ITEMS]))
    stored = [shop.ITEMS[0] | {"size": None}, *shop.ITEMS[1:5]]
    items = [item | {"size": item["size"] or [2.0, 2.0]} for item in stored]
    model = shop.write_shop(archive, tmp_path / "shop", "features.size.default = 2", stored)
    with serving(
        model, "--prediction-log", tmp_path / "log", "--prediction-log-share", 1, "--workers", 1, command=SERRATE
    ) as server:
        body = {"shared": shop.USER, "inputs": {"item": [item["item"] for item in items]}, "explain": True}
        answer = server.client.post("/predict", json=body).json()
        server.wait_for(lambda: list((tmp_path / "log").rglob("[!.]*.parquet")))
        server.process.kill()
    logged = pq.read_table(tmp_path / "log")["features"].to_pylist()
    assert logged == [shop.USER | item for item in stored]
    assert answer["model_inputs"] == {name: [(shop.USER | item)[name] for item in items] for name in logged[0]}

    shop.write_items(model.parent, [item | {"size": [9.0, 9.0], "tags": [1]} for item in shop.ITEMS])
    subprocess.run([*SERRATE, "predict", model, tmp_path / "log", "-o", tmp_path / "again.parquet"], check=True)
    assert_close(pq.read_table(tmp_path / "again.parquet")["dot"].to_pylist(), shop.eager(items)["dot"])


@pytest.mark.slow
def test_a_request_whose_shared_values_would_fill_the_memory_is_dropped_alone(ranker, tmp_path):
    with serving(
        ranker, "--prediction-log", tmp_path, "--prediction-log-share", 1, "--workers", 1, command=SERRATE
    ) as server:
        server.predict({"shared": ROWS[0] | {"country": "x" * 50_000}, "inputs": {}, "rows": 10_000})
        server.predict({"instances": ROWS})
        server.wait_for(lambda: server.metric("serrate_prediction_log_rows_total", outcome="written") == len(ROWS))
        assert server.metric("serrate_prediction_log_rows_total", outcome="dropped") == 10_000


@pytest.fixture(scope="module")
def shop_archive(tmp_path_factory):
    example = shop.tensors([shop.USER | item for item in shop.ITEMS])
    return exports.save(tmp_path_factory.mktemp("shop") / "shop.pt2", shop.model(), example)


@pytest.mark.parametrize(
    ("rules", "stored", "sent", "logged"),
    [
        ("item.fallback_id = 3", [3, 6], [6, 7, 99], [6, 3, 3]),
        ("item.fallback_id = 4", [3, 6], [6, 7, 99], [6, 4, 4]),
        ('item = {vocabulary = "words", fallback_id = 0}', ["b", "c"], ["c", "d"], ["c", "a"]),
        ('item.hash = "xxh64"', ["a", "\xe9"], ["e\u0301"], ["\xe9"]),
    ],
)
def test_a_key_that_stood_for_another_gives_the_logged_score(shop_archive, tmp_path, rules, stored, sent, logged):
    (tmp_path / "words").write_text("a\nb\nc\nd")
    items = [item | {"item": key} for item, key in zip(shop.ITEMS[1:], stored, strict=False)]
    path = shop.write_shop(shop_archive, tmp_path, f"[features]\nsize.default = 2\n{rules}", items)
    model = open_local(path, settings := Settings(device="cpu", backend="eager"))
    request = model.decoder.decode_objects(document := {"shared": shop.USER, "inputs": {"item": sent}})
    scores, _ = model.score_and_flag(request.rows)
    record = Record(0, "", "", read_document(document, model.decoder.spec), request.stored, scores)
    write_log(tmp_path / "log", [log_table("m", "1", model.info.signature, model.decoder.spec.rules, [record])])

    score_file(model, tmp_path / "log", tmp_path / "again.parquet", ["features", "outputs"], settings)
    again = pq.read_table(tmp_path / "again.parquet").flatten().to_pydict()
    assert_close(again["head"], again["outputs.head"])
    assert (again["features.item"], pq.read_table(tmp_path / "log")["sent_key"].to_pylist()) == (logged, sent)
