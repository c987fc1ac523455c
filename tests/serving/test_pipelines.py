"""A whole feed in one call: a next-item model retrieves, and a two-tower model ranks what it has of those."""

import json
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow.dataset as ds
import pytest
import tritonclient.grpc as triton

import serrate
from serrate.core.settings import Settings
from serrate.errors import NotReady, RequestError
from serrate.repository.pipelines import PipelineStage
from serrate.serving.local import Predictor, open_local
from serrate.wire.options import Options
from tests.callers import traffic, wait_for_more
from tests.engine.retrieval import market
from tests.engine.retrieval.conftest import archives  # noqa: F401
from tests.engine.retrieval.market import NextItem, Towers
from tests.servers import serving

SERRATE = sys.executable, "-m", "serrate"  # this environment has the extras
FLAGS = "--device", "cpu", "--poll-seconds", 0.05, "--default-model", "home"
BLEND = {"click": 1, "buy": 5}
PIPELINE = """format = 1

[[stage]]
model = "retrieval"
top_k = 60

[[stage]]
model = "ranker"
version = "VERSION"
rank_by = { click = 1, buy = 5 }
"""
RETRIEVAL, RANKER, RNG = NextItem(), Towers(), random.Random(0)
FOUND = [market.random_item(RNG, RETRIEVAL, key) for key in range(1, 500)]
RANKED = {version: {key: market.random_item(RNG, RANKER, key) for key in range(1, 500) if key % 7} for version in "12"}


def write_pipeline(folder, ranker="1", text=PIPELINE):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pipeline.toml").write_text(text.replace("VERSION", ranker))


@pytest.fixture
def repository(archives, tmp_path):  # noqa: F811
    market.write_version(tmp_path / "models/retrieval/1", archives[NextItem], RETRIEVAL, FOUND)
    market.write_version(tmp_path / "models/ranker/1", archives[Towers], RANKER, list(RANKED["1"].values()))
    write_pipeline(tmp_path / "models/home/1")
    return tmp_path / "models"


def body(number=0):
    filter = {"in_stock": True} | ({} if number % 2 else {"price": {"max": 20}})  # only the ranker has the price
    return {"shared": {"history": [number % 20, 7, 9]}, "top_k": 5, "filter": filter, "exclude": [7, 9]}


def expected(sent, ranker="1", found=FOUND):
    """The answer's items and outputs, and how many the ranker lacks."""
    shared, filter = sent["shared"], sent["filter"]
    if "price" in filter:
        passing = {key for key, item in RANKED[ranker].items() if market.passes(item, {"price": filter["price"]})}
        found = [item for item in found if item["history"] in passing]
    keys, _ = market.best(RETRIEVAL, found, shared, 60, "tied", {"in_stock": filter["in_stock"]}, sent["exclude"])
    known = [RANKED[ranker][key] for key in keys if key in RANKED[ranker]]
    items, outputs = market.best(RANKER, known, shared, sent["top_k"], BLEND)
    return {"items": items, "outputs": outputs}, len(keys) - len(known)


def test_serrate_load_runs_it(repository):
    predictor = serrate.load(repository / "home/1/pipeline.toml", device="cpu")
    found, (answer, _) = predictor.predict(**body()), expected(body())
    assert {name: scores.tolist() for name, scores in found.items()} == answer["outputs"] | {"items": answer["items"]}
    assert predictor.predict(**body() | {"filter": {"category": []}})["items"].tolist() == []
    for wrong, path in [
        ({"shared": {"history": [1, 2, 3], "histroy": []}}, "shared.histroy"),
        ({"shared": {"history": [1, 2, 3], "price": 1}}, "shared.price"),
        ({"shared": {}}, "shared.history"),
        ({"filter": {"colour": "red"}}, "filter.colour"),
        ({"filter": {"price": "low"}}, "filter.price"),
        ({"inputs": {"item": [1]}}, "inputs"),
        ({"outputs": ["tied"]}, "outputs[0]"),
        ({"top_k": None}, "top_k"),
    ]:
        with pytest.raises(RequestError) as caught:
            predictor.predict(**body() | wrong)
        assert (caught.value.status, caught.value.path) == (422, path)


def assert_feed(predictor, sent, answer):
    scores = {name: array.tolist() for name, array in predictor.predict(**sent).items()}
    assert scores == answer["outputs"] | {"items": answer["items"]}


def full_feed(number=1):
    """A request for as many items as are retrieved, and its answer."""
    sent = body(number) | {"top_k": 60}
    return sent, expected(sent, found=[item for item in FOUND if item["history"] in RANKED["1"]])[0]


def test_neither_a_later_stages_filter_nor_the_items_that_it_lacks_shorten_a_feed(repository, monkeypatch):
    ranked = dict(RANKED["1"])
    monkeypatch.setitem(RANKED, "1", ranked)
    limit = sorted(item["price"] for item in ranked.values())[100]
    cheap = body() | {"top_k": 20, "filter": {"in_stock": True, "price": {"max": limit}}}
    for number in range(2):
        predictor = serrate.load(repository / "home/1", device="cpu")
        for sent, answer in ((cheap, expected(cheap)[0]), full_feed()):
            assert len(answer["items"]) == sent["top_k"]
            assert_feed(predictor, sent, answer)
        first, second = expected(cheap)[0]["items"][:2]
        ranked[first] = ranked[first] | {"price": limit + 1}
        added = [
            item | {"price": limit, "item": key} for key, item in zip(range(7, 200, 7), ranked.values(), strict=False)
        ]
        ranked |= {item["item"]: item for item in added}
        changed = market.as_table([ranked[first], *(item for item in added if item["item"] not in (first, second))])
        serrate.export_delta(
            repository / f"ranker/1/deltas/{number}", items=changed, remove=[ranked.pop(second)["item"]]
        )


@pytest.mark.parametrize("changes", ["", "changed", "changed removed", "changed removed retrieval"])
def test_stages_with_the_same_keys_hand_over_positions_and_look_up_only_what_deltas_moved(
    archives,  # noqa: F811
    tmp_path,
    monkeypatch,
    changes,
):
    rng, found = random.Random(1), list(FOUND)
    ranked = {key: market.random_item(rng, RANKER, key) for key in range(1, 500)}
    market.write_version(tmp_path / "retrieval/1", archives[NextItem], RETRIEVAL, found)
    market.write_version(tmp_path / "ranker/1", archives[Towers], RANKER, list(ranked.values()))
    write_pipeline(tmp_path / "home/1")
    sent = body(1) | {"top_k": 59}
    monkeypatch.setitem(RANKED, "1", ranked)
    first, second, third = expected(sent)[0]["items"][:3]
    if "changed" in changes:
        ranked[first] = market.random_item(rng, RANKER, first)
        gone = [ranked.pop(second)["item"]] if "removed" in changes else None
        serrate.export_delta(tmp_path / "ranker/1/deltas/1.delta", items=market.as_table([ranked[first]]), remove=gone)
    if "retrieval" in changes:
        serrate.export_delta(tmp_path / "retrieval/1/deltas/1.delta", items=market.as_table([found[third - 1]]))
    predictor, looked_up, words_of = serrate.load(tmp_path / "home/1", device="cpu"), [], Options._words_of
    monkeypatch.setattr(Options, "_words_of", lambda *given: looked_up.append(len(given[2])) or words_of(*given))
    assert_feed(predictor, sent, expected(sent)[0])
    assert looked_up[:1] == [len(changes.split())] * bool(changes)


def test_a_stage_that_no_longer_fits_is_not_the_callers_fault(repository):
    models = [open_local(repository / name / "1/model.pt2", Settings(device="cpu")) for name in ("retrieval", "ranker")]
    stages = PipelineStage("retrieval", top_k=60), PipelineStage("ranker", rank_by="gone")
    with pytest.raises(NotReady, match="stage 2, 'ranker', has no output 'gone'"):
        Predictor(*models, stages=stages).predict(**body())


def test_a_key_that_a_later_stage_cannot_spell_is_left_out(repository):
    retrieval, ranker = repository / "retrieval/1", repository / "ranker/1"
    (retrieval / "words.txt").write_text("pad\na\nsku-2\nb")
    rules = '[features.history]\nvocabulary = "words.txt"\n'
    (retrieval / "model.toml").write_text(rules + '[items]\noutput = "tied"\nkey = "history"')
    (ranker / "model.toml").write_text(f"{rules}[features.item]\nbase = 16\n{RANKER.toml}")
    shutil.copy(retrieval / "words.txt", ranker)
    pd.DataFrame([RANKED["1"][key] | {"item": f"{key:x}"} for key in (10, 11, 12)]).to_parquet(ranker / "items.parquet")
    predictor = serrate.load(repository / "home/1", device="cpu")
    for filter in ({}, {"price": {"min": -1e9}}):
        assert sorted(predictor.predict(shared={"history": ["a"] * 3}, top_k=9, filter=filter)["items"]) == ["a", "b"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("top_k = 60", "", "stage.1.top_k: say how many"),
        ("top_k = 60", "topk = 60", "stage.1.topk: unknown key; did you mean 'top_k'"),
        ("top_k = 60", "top_k = 0", "stage.1.top_k: expected `int` >= 1"),
        ("[[stage]]", "[[stages]]", "did you mean 'stage'"),
        ("format = 1", "format = 2", "upgrade serrate"),
        ("click = 1, buy = 5", "click = 0", "stage.2.rank_by: weights must be"),
        ("click", "clicks", "stage 2, 'ranker', has no output 'clicks' to rank by; did you mean 'click'"),
        ("VERSION", "9", "stage 2 names version 9 of 'ranker'"),
    ],
)
def test_a_file_that_does_not_fit_names_the_cause(repository, old, new, cause):
    write_pipeline(repository / "home/1", text=PIPELINE.replace(old, new))
    with pytest.raises(serrate.SerrateError, match=cause):
        serrate.load(repository / "home/1", device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["whole", "split"])
def test_every_protocol_gets_the_feed_and_each_stage_is_counted_and_logged(repository, tmp_path, layout):
    logging = "--prediction-log", tmp_path / "log", "--prediction-log-share", 1, "--audit-cores", 1
    with serving(repository, *FLAGS, *logging, "--layout", layout, "--grpc-port", 0, command=SERRATE) as server:
        with ThreadPoolExecutor(16) as pool:
            replies = list(pool.map(lambda n: server.client.post("/models/home/predict", json=body(n)), range(64)))
        answers, missing = zip(*(expected(body(number)) for number in range(64)), strict=True)
        assert [reply.json() for reply in replies] == [{"model": "home", "version": "1"} | each for each in answers]
        assert (
            server.metric("serrate_pipeline_missing_items_total", stage="2", stage_model="ranker") == sum(missing) > 0
        )
        for stage, name in enumerate(["retrieval", "ranker"], 1):
            assert server.metric("serrate_pipeline_stage_duration_seconds_count", stage=str(stage)) == 64
            assert server.metric("serrate_requests_total", model=name, status="200") == 64
            assert server.metric("serrate_batch_requests_sum", model=name) == 64
            assert server.metric("serrate_engine_busy_seconds_total", model=name) > 0
        assert server.metric("serrate_score_count", model="retrieval", output="tied") == 64 * 60
        assert server.metric("serrate_model_info", model="home", device="none") == 1

        sent, answer = full_feed()
        assert server.client.post("/predict", json=sent).json()["items"] == answer["items"]
        assert server.metric("serrate_pipeline_missing_items_total") == sum(missing) + expected(sent)[1]

        sent, history = body(), np.array([body()["shared"]["history"]])
        asked = {"top_k": 5, "filter": json.dumps(sent["filter"]), "exclude": "[7, 9]"}
        tensor = {"name": "history", "datatype": "INT64", "shape": [1, 3], "data": history.tolist()}
        answer = server.client.post("/v2/models/home/infer", json={"inputs": [tensor], "parameters": asked}).json()
        assert {each["name"]: each["data"] for each in answer["outputs"]} == answers[0]["outputs"] | {
            "items": answers[0]["items"]
        }
        two = tensor | {"shape": [2, 3], "data": [1] * 6}
        refusal = server.client.post("/v2/models/home/infer", json={"inputs": [two], "parameters": asked})
        assert "a feed takes one, the user's" in refusal.json()["error"]
        with triton.InferenceServerClient(server.grpc_address) as grpc:
            inputs = [triton.InferInput("history", [1, 3], "INT64").set_data_from_numpy(history)]
            assert grpc.infer("home", inputs, parameters=asked).as_numpy("items").tolist() == answers[0]["items"]
            found = grpc.infer("ranker", inputs, parameters=asked | {"items": "all", "rank_by": json.dumps(BLEND)})
            keys, _ = market.best(RANKER, RANKED["1"].values(), rank_by=BLEND, **sent)
            assert found.as_numpy("items").tolist() == keys

        assert server.client.post("/predict", json=server.client.get("/models/home/example").json()).status_code == 200
        assert server.client.post("/predict", json=body(), headers={"x-timeout-ms": "0.001"}).status_code in (429, 504)
        assert server.client.get("/openapi.json").status_code == 200
        for name in ("retrieval", "ranker"):
            server.wait_for(
                lambda name=name: (
                    server.client.post("/predict", json=body())
                    and server.metric("serrate_audits_total", model=name, outcome="agreed")
                )
            )
        assert (
            server.metric("serrate_audits_total", outcome="disagreed")
            + server.metric("serrate_audits_total", outcome="failed")
            == 0
        )

        serrate.export_delta(
            repository / "retrieval/1/deltas/1",
            items=pd.DataFrame({"history": answers[0]["items"][:2], "in_stock": False}),
        )
        sold_out = [
            item | {"in_stock": False} if item["history"] in answers[0]["items"][:2] else item for item in FOUND
        ]
        after = expected(body(), found=sold_out)[0]
        server.wait_for(lambda: server.client.post("/predict", json=body()).json()["items"] == after["items"])

        assert server.status("/v2/models/home/ready") == 200
        shutil.rmtree(repository / "ranker")
        server.wait_for(lambda: server.status("/v2/models/home/ready") == 503)
        with triton.InferenceServerClient(server.grpc_address) as grpc:
            assert (grpc.is_model_ready("home"), grpc.is_model_ready("retrieval")) == (False, True)
    for row in ds.dataset(tmp_path / "log/retrieval").to_table().to_pylist()[::97]:
        scores = RETRIEVAL.eager(row["features"]["history"], [{"history": int(row["item"])}])
        assert scores["tied"] == [row["outputs"]["tied"]]
    for file in (tmp_path / "log/ranker").iterdir():
        for row in ds.dataset(file).to_table().to_pylist()[::37]:
            scores = RANKER.eager(row["features"]["history"], [row["features"]])
            assert scores["buy"] == [row["outputs"]["buy"]]


@pytest.mark.slow
def test_stages_roll_out_together_and_a_key_keeps_its_version(repository, archives):  # noqa: F811
    def ask(key):
        reply = server.client.post("/predict", json=body(), headers={"x-route-key": key, "connection": "close"})
        return reply.json()["version"]

    def problems():
        return {
            (each["name"], each["version"]): each["error"] for each in server.client.get("/models").json()["problems"]
        }

    def loaded():
        return {(each["name"], each["version"]) for each in server.client.get("/models").json()["models"]}

    with serving(repository, *FLAGS, "--workers", 2, command=SERRATE) as server, traffic(server, body, 2) as outcomes:
        write_pipeline(repository / "home/2", "2")
        assert "names version 2 of 'ranker', which is not there" in server.wait_for(
            lambda: problems().get(("home", "2"))
        )
        (repository / "home/versions.toml").write_text("pin = 1\nshadow = 2\nshadow_share = 1")
        market.write_version(repository / "ranker/.2", archives[Towers], RANKER, list(RANKED["2"].values()))
        (repository / "ranker/.2").rename(repository / "ranker/2")
        server.wait_for(lambda: server.metric("serrate_shadow_difference_sum", model="home", output="items"))
        assert {("ranker", "1"), ("ranker", "2")} <= loaded()

        (repository / "home/versions.toml").write_text("weights = { 1 = 1, 2 = 1 }")
        server.wait_for(lambda: all(len({ask(str(key)) for key in range(start, 40, 2)}) == 2 for start in (0, 1)))
        wait_for_more(server, outcomes)
        assert [len({ask(str(key)) for _ in range(4)}) for key in range(20)] == [1] * 20

        (repository / "home/versions.toml").unlink()
        server.wait_for(lambda: loaded() == {("retrieval", "1"), ("ranker", "2"), ("home", "2")})
        shutil.rmtree(repository / "ranker/2")  # the model's own traffic goes back to version 1
        server.wait_for(lambda: ("ranker", "1") in loaded())
        wait_for_more(server, outcomes)
    assert {outcome.status for outcome in outcomes} == {200}
    answers = {(number, version): expected(body(number), version)[0] for number in range(20) for version in "12"}
    for number, _, answer in outcomes:
        assert answer["items"] == answers[number % 20, answer["version"]]["items"]
