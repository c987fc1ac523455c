"""Filters, blends, next-item models and pipelines, as the OpenAPI document and the metadata describe them."""

import json
import random
import sys

import jsonschema
import pytest

from tests.engine.retrieval import market
from tests.engine.retrieval.conftest import archives  # noqa: F401
from tests.engine.retrieval.market import NextItem, Towers
from tests.servers import serving

pytestmark = pytest.mark.slow

USER = {"shared": {"history": [1, 7, 9]}, "top_k": 4}
ALL = USER | {"items": "all"}
BLEND = {"click": 1, "buy": 0.5}
FILTER = {"in_stock": True, "category": {"not": ["hair"]}, "rating": {"min": 1, "max": None}, "labels": ["new", "eco"]}
HISTORY = {"name": "history", "datatype": "INT64", "shape": [1, 3], "data": [1, 7, 9]}
STAGES = {
    "home": '[[stage]]\nmodel = "next"\ntop_k = 60\n[[stage]]\nmodel = "towers"\n',
    "back": '[[stage]]\nmodel = "towers"\ntop_k = 60\nrank_by = "buy"\n[[stage]]\nmodel = "next"\ntop_k = 5\n',
    "text": '[[stage]]\nmodel = "words"\ntop_k = 60\n[[stage]]\nmodel = "words"\nrank_by = "layer"\n',
}
WORDS = '[features.history]\nvocabulary = "words.txt"\n[items]\noutput = "tied"\nkey = "history"\n'


@pytest.fixture(scope="module")
def server(archives, tmp_path_factory):  # noqa: F811
    folder, rng = tmp_path_factory.mktemp("models"), random.Random(0)
    for name, kind in {"next": NextItem(), "towers": Towers()}.items():
        items = [market.random_item(rng, kind, key) for key in range(1, 200)]
        market.write_version(folder / name / "1", archives[type(kind)], kind, items)
    (folder / "bare.pt2").hardlink_to(archives[NextItem])
    (folder / "words.pt2").hardlink_to(archives[NextItem])
    (folder / "words.txt").write_text("".join(f"word {number}\n" for number in range(market.IDS)))
    (folder / "words.toml").write_text(WORDS)
    for name, stages in STAGES.items():
        (folder / name).mkdir()
        (folder / name / "pipeline.toml").write_text(f"format = 1\n{stages}")
    with serving(folder, "--device", "cpu", "--workers", 1, command=(sys.executable, "-m", "serrate")) as running:
        running.document = running.client.get("/openapi.json").json()
        yield running


def content_of(server, path):
    """The JSON content of the route's request, and that of its answer."""
    operation = server.document["paths"][path]["post"]
    return [each["content"]["application/json"] for each in (operation["requestBody"], operation["responses"]["200"])]


def validator(server, content):
    return jsonschema.Draft202012Validator(content["schema"] | {"components": server.document["components"]})


def checked_answer(server, path, body):
    """To a request that must succeed, where both fit their schemas."""
    request, response = content_of(server, path)
    reply = server.client.post(path, json=body)
    assert reply.status_code == 200, reply.text
    validator(server, request).validate(body)
    validator(server, response).validate(reply.json())
    return reply.json()


def test_every_schema_is_well_formed_and_every_example_works(server):
    for schema in server.document["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(schema)
    for name in ("next", "towers", "bare", "words", *STAGES):
        for path in (f"/models/{name}/predict", f"/v2/models/{name}/infer"):
            checked_answer(server, path, content_of(server, path)[0]["example"])
            assert "X-Route-Key" in [each["name"] for each in server.document["paths"][path]["post"]["parameters"]]
        checked_answer(server, f"/models/{name}/predict", server.client.get(f"/models/{name}/example").json())


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("towers", ALL | {"rank_by": BLEND, "filter": FILTER | {"item": {"max": "150"}}, "exclude": [3, "4"]}),
        ("towers", USER | {"inputs": {"item": [5, 6, 7], "price": [None, 3, None]}, "rank_by": BLEND, "filter": {}}),
        ("towers", USER | {"instances": [{"item": 650, "price": 1, "tags": [1]}, {"item": 5}], "rank_by": "buy"}),
        ("next", ALL | {"filter": FILTER, "rank_by": {"tied": 1, "layer": -2}, "explain": True}),
        ("next", {"inputs": {"history": [[1, 2, 3]]}}),
        ("bare", ALL | {"rank_by": "running", "filter": {"item": {"min": 5}}, "outputs": ["running"]}),
        ("home", USER | {"rank_by": BLEND, "filter": FILTER | {"price": [1, 2, 3]}, "exclude": [7], "explain": True}),
        ("home", ALL | {"rank_by": "head", "outputs": ["buy"], "inputs": None}),
        ("back", {"shared": USER["shared"]}),
        ("text", {"shared": {"history": ["word 1"] * 3}, "top_k": 2, "filter": {"history": {"not": "word 2"}}}),
    ],
)
def test_what_the_server_takes_and_gives_fits_the_schemas(server, name, body):
    assert checked_answer(server, f"/models/{name}/predict", body)["outputs"]


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("towers", ALL | {"rank_by": "buy", "filter": {"colour": "red"}}),
        ("towers", ALL | {"rank_by": "buy", "filter": {"category": {"min": "a"}}}),
        ("towers", ALL | {"rank_by": "buy", "shared": {"history": [1, 2, 3], "price": 1}}),
        ("towers", ALL | {"rank_by": {"clicks": 1}}),
        ("next", ALL | {"filter": {"in_stock": 1}}),
        ("next", USER | {"inputs": {}, "rows": 1}),
        ("home", {"shared": USER["shared"], "rank_by": "buy"}),
        ("home", USER | {"rank_by": "tied"}),
        ("home", USER | {"rank_by": "buy", "inputs": {"item": [1]}}),
        ("back", {"shared": {"history": [1, 2, 3], "histroy": []}}),
    ],
)
def test_what_the_server_refuses_does_not_fit(server, name, body):
    path = f"/models/{name}/predict"
    assert server.client.post(path, json=body).status_code == 422
    assert not validator(server, content_of(server, path)[0]).is_valid(body)


@pytest.mark.parametrize("spell", [lambda value: value, json.dumps], ids=["as it is", "as text"])
@pytest.mark.parametrize(("name", "blend"), [("towers", BLEND), ("next", {"layer": 2}), ("home", BLEND)])
def test_open_inference_parameters_fit_the_schemas(server, name, blend, spell):
    parameters = {"items": "all", "top_k": 4, "filter": spell(FILTER), "exclude": spell([7]), "rank_by": spell(blend)}
    body = {"inputs": [HISTORY], "outputs": [{"name": "items"}], "parameters": parameters}
    (items,) = checked_answer(server, f"/v2/models/{name}/infer", body)["outputs"]
    assert (items["name"], items["shape"]) == ("items", [4])


@pytest.mark.parametrize(("name", "rank_by"), [("home", "buy"), ("back", "tied")])
def test_a_pipelines_metadata_lists_the_users_tensors_and_those_of_its_answer(server, name, rank_by):
    metadata = server.client.get(f"/v2/models/{name}").json()
    assert metadata["inputs"] == [{"name": "history", "datatype": "INT64", "shape": [-1, 3]}]
    outputs = [{"name": each["name"]} for each in metadata["outputs"]]
    body = {"inputs": [HISTORY], "outputs": outputs, "parameters": {"top_k": 4, "rank_by": rank_by}}
    answer = checked_answer(server, f"/v2/models/{name}/infer", body)["outputs"]
    assert [each["shape"] for each in answer] == [[4]] * 4
    assert [{"name": each["name"], "datatype": each["datatype"], "shape": [-1]} for each in answer] == metadata[
        "outputs"
    ]


def test_keys_that_are_strings_are_listed_as_bytes(server):
    assert server.client.get("/v2/models/text").json()["outputs"][-1]["datatype"] == "BYTES"
