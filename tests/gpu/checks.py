"""A real server on the stand-in device, and the checks that it must pass.

A model's `spec` is as a shared export's `cases.json`: a tolerance, and cases of rows with the eager model's scores.
"""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tests.gpu.counts import VARIABLE, Counts
from tests.servers import serving

HERE = Path(__file__).parent
BATCH_ROWS = 48  # few buckets, but some of each spacing
ONE_BATCH = {"copies_in": 1, "graph_launches": 1, "copies_out": 1, "waits": 1}


@contextmanager
def on_stand_in(models, *flags, env=None):
    """A server of that folder. Its `counts` are those of its engine's device."""
    counts = models.with_suffix(".counts")
    path = [str(HERE / "engine_only"), str(HERE.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"PYTHONPATH": os.pathsep.join(path), VARIABLE: str(counts)} | (env or {})
    flags = ("--device", "cuda", "--batch-rows", BATCH_ROWS, *flags)
    shown = Counts(counts)
    with serving(models, "--target-ms", 60_000, *flags, env=env, ready=False) as server:
        assert "engine-0" in server.wait_for(lambda: len(found := server.children()) > 1 and found)
        server.counts = shown
        yield server
        print(server.output)  # which pytest shows where a test fails


def wait_for_load(server, name):
    def serves():
        page = server.client.get("/models").json()
        for problem in page["problems"]:
            assert problem["name"] != name, problem["error"]
        return any(model["name"] == name for model in page["models"]) or time.sleep(0.2)

    server.wait_for(serves, seconds=900)


def post(server, name, body):
    return server.client.post(f"/models/{name}/predict", json=body)


def requests_of(spec):
    """Each case's body and scores. One with shared features comes in both forms."""
    for case in spec["cases"]:
        rows, shared = case["instances"], case.get("shared")
        yield {"instances": rows}, case["outputs"]
        if shared:
            rest = [{name: cell for name, cell in row.items() if name not in shared} for row in rows]
            yield {"shared": {name: rows[0][name] for name in shared}, "instances": rest}, case["outputs"]


def assert_scores(reply, expected, tolerance):
    assert reply.status_code == 200, reply.text
    found = reply.json()["outputs"]
    assert found.keys() == expected.keys()
    for name, rows in expected.items():
        for own, wanted in zip(found[name], rows, strict=True):
            own, wanted = np.array(own, float), np.array(wanted, float)
            np.testing.assert_allclose(own, wanted, tolerance, tolerance, err_msg="wrong scores", strict=True)


def check_scores(server, name, spec):
    wait_for_load(server, name)
    for body, expected in requests_of(spec):
        assert_scores(post(server, name, body), expected, spec["tolerance"])
    assert server.client.get(f"/models/{name}").json()["engine"]["device"] == "standin:0"


def check_under_load(server, specs, repeats):
    """Every request of these models so many times, in a mixed order, from callers at once."""
    for name in specs:
        wait_for_load(server, name)
    requests = [(name, *request) for name, spec in specs.items() for request in requests_of(spec)] * repeats
    random.Random(0).shuffle(requests)
    with ThreadPoolExecutor(12) as callers:
        replies = list(callers.map(lambda request: post(server, *request[:2]), requests))
    for (name, _, expected), reply in zip(requests, replies, strict=True):
        assert_scores(reply, expected, specs[name]["tolerance"])


def count_batches(server, name, spec):
    """What the device does for each of the model's batches, on average."""
    wait_for_load(server, name)
    bodies = [body for body, _ in requests_of(spec)]
    for body in bodies:  # a rare kind of batch is captured when it first comes
        post(server, name, body).raise_for_status()
    before = server.metric("serrate_batch_requests_count", model=name)
    with server.counts.during() as counted:
        for body in bodies:
            post(server, name, body).raise_for_status()
    batches = server.metric("serrate_batch_requests_count", model=name) - before
    assert batches >= len(bodies)
    return {kind: count / batches for kind, count in counted.items()}


def check_counts(server, name, spec):
    """Each batch is one copy in, one graph launch, one copy out and one wait, with no rung dropped."""
    counted = count_batches(server, name, spec)
    fallbacks = server.client.get(f"/models/{name}").json()["engine"]["fallbacks"]
    assert (counted, fallbacks) == (ONE_BATCH, {}), f"other counts: {counted}, with the fallbacks {fallbacks}"
