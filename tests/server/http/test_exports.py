"""Real exports, through a real server."""

import copy
import gzip
import json
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import msgpack
import numpy as np
import pytest

from tests.servers import serving
from tests.shared import shared_export

ODDITIES = [
    *(None, True, "", "7", "x" * 999, "\u2028é", -1, 0, 1.5, 1e300, 2**31, 2**63, 2**64 - 1, -(2**63)),
    *([], [[]], [None], [2**63], [[1], [2]], {}, {"values": []}, {"values": [1], "weights": [3e38]}),
    *({"values": [1], "lengths": [2**62, 2**62]}, {"values": [1], "offsets": []}, {"dtype": "O", "data": ""}),
    {"keys": ["a"], "values": [], "lengths": []},
]
FIELDS = ["instances", "inputs", "shared", "rows", "outputs", "packed", "values", "lengths", "offsets", "weights"]


@pytest.fixture(scope="module", params=["ir_weighted_mean", "ir_static_offsets"])
def export(request):
    """Between them: a batch of 2 to 16 and a fixed one, weights, dense features and several outputs."""
    archive, spec = shared_export(request.param)
    with serving(archive, "--batch-ids", 60) as server:
        yield server, spec


def test_any_mix_of_concurrent_requests_gets_the_eager_models_scores(export):
    server, spec = export
    rng = random.Random(0)
    known = [
        (row, {name: scores[i] for name, scores in case["outputs"].items()})
        for case in spec["cases"]
        for i, row in enumerate(case["instances"])
    ]
    requests = [rng.choices(known, k=rng.choice([1, 1, 1, 2, 3, 5, 17, 50])) for _ in range(150)]
    with ThreadPoolExecutor(16) as callers:
        answers = list(callers.map(lambda picks: server.predict({"instances": [row for row, _ in picks]}), requests))
    for picks, outputs in zip(requests, answers, strict=True):
        for name in picks[0][1]:
            expected = np.array([scores[name] for _, scores in picks], float)
            np.testing.assert_allclose(np.array(outputs[name], float), expected, spec["tolerance"], spec["tolerance"])


def mutated(body, rng):
    """`body`, with one place in it replaced, removed or added."""
    body = node = copy.deepcopy(body)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8):
            break
        node = node[key]
    action = rng.random()
    if action < 0.15:
        del node[key]
    else:
        node[rng.choice(FIELDS) if action < 0.3 and isinstance(node, dict) else key] = rng.choice(ODDITIES)
    return body


def test_no_body_gets_a_500_or_a_hang(export):
    server, spec = export
    rng, rows = random.Random(0), spec["cases"][0]["instances"][:2]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    flat = {"values": [1, 2, 3], "offsets": [0, 1, 3], "lengths": [1, 2]}
    sparse = {name: flat for name, feature in spec["features"].items() if feature["kind"] == "sparse"}
    seeds = [{"instances": rows}, {"inputs": columns}, {"inputs": columns | sparse}]
    seeds.append({"shared": rows[0], "inputs": {}, "rows": 2})
    statuses = set()
    for _ in range(600):
        body, headers = mutated(rng.choice(seeds), rng), {}
        raw = bytearray(json.dumps(body).encode() if rng.random() < 0.5 else msgpack.packb(body))
        if rng.random() < 0.1:
            raw, headers = bytearray(gzip.compress(raw, mtime=0)), {"Content-Encoding": "gzip"}
        if rng.random() < 0.3:
            at = rng.randrange(len(raw))
            raw[at : at + rng.choice([0, 1, 1, len(raw)])] = rng.randbytes(rng.randrange(3))
        reply = server.client.post("/predict", content=bytes(raw), headers=headers)
        assert reply.status_code < 500, (bytes(raw), reply.text, server.output)
        statuses.add(reply.status_code)
    assert statuses >= {200, 400, 422}


def test_the_docs_page_has_the_loaded_models_own_schemas(export):
    server, spec = export
    assert "url: 'openapi.json'" in server.client.get("/docs").text
    document = server.client.get("/openapi.json").json()
    operation = document["paths"]["/predict"]["post"]

    def validator(part):
        schema = part["content"]["application/json"]["schema"]
        return jsonschema.Draft202012Validator(schema | {"components": document["components"]})

    request, rows = validator(operation["requestBody"]), spec["cases"][0]["instances"]
    request.validate({"instances": rows})
    assert not request.is_valid({"instances": [rows[0] | {"no_such_feature": [1]}]})
    example = operation["requestBody"]["content"]["application/json"]["example"]
    validator(operation["responses"]["200"]).validate(server.client.post("/predict", json=example).json())
    validator(operation["responses"]["422"]).validate(server.client.post("/predict", json={}).json())


def test_a_models_description_gives_its_true_features_and_batch_limit(export):
    server, spec = export
    (model,) = server.client.get("/models").json()["models"]
    assert model.pop("traffic_share") == 1
    assert (model.pop("changes"), model.pop("shadow_share")) == ([], 0)
    assert model == server.client.get(f"/models/{model['name']}/versions/1").json()
    assert model["batch"]["max_rows"] == spec["max_batch"]
    assert model["features"].keys() == spec["features"].keys()
    for name, feature in spec["features"].items():
        assert feature.items() <= model["features"][name].items()
