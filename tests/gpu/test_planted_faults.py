"""A small model on the stand-in device: it passes every check, also across a swap, and planted faults fail them."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn

from tests.exports import Model, flat, save, starts
from tests.gpu.checks import (
    assert_scores,
    check_counts,
    check_scores,
    check_under_load,
    on_stand_in,
    post,
    requests_of,
    wait_for_load,
)

pytestmark = pytest.mark.slow

IDS, WIDTH = 50, 8


def forward(m, x, place, tags_values, tags_offsets):
    """`place` is doubled, so that only a guard on the device can check it."""
    hidden = m.layer(m.tags(tags_values, tags_offsets)) * x[:, None]
    return {"score": hidden.gather(1, place[:, None] * 2).squeeze(1)}


def arguments(rows):
    tags = [row["tags"] for row in rows]
    dense = {name: torch.tensor([row[name] for row in rows]) for name in ("x", "place")}
    return dense | {"tags_values": flat(tags), "tags_offsets": starts(tags)}


def random_row():
    tags = torch.randint(IDS, (int(torch.randint(1, 6, ())),)).tolist()
    return {"x": float(torch.rand(())) + 1, "place": int(torch.randint(WIDTH // 2, ())), "tags": tags}


torch.manual_seed(0)
REQUESTS = [[random_row() for _ in range(count)] for count in (1, 2, 3, 7, 20, 33, 47, 200)]


def export(path):
    """A model of its own weights. Returns its spec."""
    model = Model(forward, tags=nn.EmbeddingBag(IDS, WIDTH, mode="sum"), layer=nn.Linear(WIDTH, WIDTH))
    save(path, model, arguments(REQUESTS[3]))
    cases = [{"instances": rows, "outputs": {"score": model(**arguments(rows))["score"].tolist()}} for rows in REQUESTS]
    return {"tolerance": 1e-5, "cases": cases}


def ship(server, source, name, version=1):
    """A copy of a model that serves, and so is in the cache. Returns its spec."""
    (folder := server.models.with_suffix(".new")).mkdir()
    shutil.copy2(server.models / f"{source}.pt2", folder / "model.pt2")
    (server.models / name).mkdir(exist_ok=True)
    folder.rename(server.models / name / str(version))
    return server.specs[source]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    specs = {name: export(models / f"{name}.pt2") for name in ("one", "other")}
    (fault := models.with_suffix(".fault")).write_text("")
    flags = "--import", "tests.gpu.planted", "--poll-seconds", 0.05
    with on_stand_in(models, *flags, env={"PLANTED_FAULT": str(fault)}) as server:
        server.models, server.fault, server.specs = models, fault, specs
        yield server


@pytest.fixture(autouse=True)
def _nothing_is_loading(server):
    for name in server.specs:
        wait_for_load(server, name)


@contextmanager
def planted(server, fault):
    server.fault.write_text(fault)
    try:
        yield
    finally:
        server.fault.write_text("")


def check_load(server, name, spec):
    check_under_load(server, {name: spec}, repeats=20)


def check_bad_index(server, name, spec):
    """It fails its own request, and the device goes on."""
    check_scores(server, name, spec)
    reply = post(server, name, {"instances": [random_row() | {"place": WIDTH}]})
    assert reply.status_code == 422, f"a bad index is not refused: {reply.text}"
    check_scores(server, name, spec)


def test_with_no_fault_every_check_passes(server):
    for check in (check_scores, check_load, check_counts, check_bad_index):
        check(server, "one", server.specs["one"])
    assert server.metric("serrate_process_restarts_total") == 0


def test_each_answer_across_swaps_has_its_own_versions_scores(server):
    specs, answers, done = {"1": ship(server, "one", "swapped")}, [], []
    bodies = [body for body, _ in requests_of(specs["1"])]
    wait_for_load(server, "swapped")

    def call():
        while not done:
            answers.extend((at, post(server, "swapped", body)) for at, body in enumerate(bodies))

    def answered_by(version):
        return any(reply.json().get("version") == version for _, reply in answers[-3:])

    with ThreadPoolExecutor() as callers:
        calls = [callers.submit(call) for _ in range(3)]
        try:
            server.wait_for(partial(answered_by, "1"))
            for version, source in ("2", "other"), ("3", "one"):
                specs[version] = ship(server, source, "swapped", version)
                server.wait_for(partial(answered_by, version))
        finally:
            done.append(True)
    for each in calls:
        each.result()
    for at, reply in answers:
        assert reply.status_code == 200, reply.text
        assert_scores(reply, specs[reply.json()["version"]]["cases"][at]["outputs"], 1e-5)
    server.wait_for(lambda: server.metric("serrate_model_info", model="swapped") == 1)
    check_counts(server, "swapped", specs["3"])


@pytest.mark.parametrize(
    ("fault", "check", "symptom"),
    [
        ("wait_during_capture", check_counts, "other counts.*not permitted when stream is capturing"),
        ("host_tensor_in_a_device_operator", check_scores, "on the same device"),
        ("unguarded_index", check_bad_index, "device-side assert"),
    ],
)
def test_a_planted_fault_fails_its_check(server, fault, check, symptom):
    assert_fails(server, fault, lambda: check(server, fault, ship(server, "one", fault)), symptom)


def test_a_buffer_that_is_reused_too_soon_costs_a_level_at_load_and_fails_the_check_later(server):
    """With a new model, since those that were loaded under an earlier fault may have lost a level to it."""
    server.specs["new"] = export(path := server.models.with_suffix(".pt2"))
    path.rename(server.models / "new.pt2")
    wait_for_load(server, "new")
    with planted(server, "buffer_reused_too_soon"):
        check_load(server, "reused", ship(server, "new", "reused"))
    assert "cuda graphs" in server.client.get("/models/reused").json()["engine"]["fallbacks"]
    check = partial(check_load, server, "new", server.specs["new"])
    assert_fails(server, "buffer_reused_too_soon", check, "wrong scores|id_out_of_range|device-side assert")


def assert_fails(server, fault, check, symptom):
    earlier = len(server.output)
    with planted(server, fault), pytest.raises(AssertionError) as failure:
        check()
    # A caller that waited behind the batch that faulted the device is told only that the engine stopped.
    told = server.output[earlier:] if "the engine stopped" in str(failure.value) else str(failure.value)
    assert re.search(symptom, told), told
