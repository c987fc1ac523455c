"""Candidates by key, scored from the items' held values. `--backend native` takes that way without a race."""

import shutil
import sys

import pandas as pd
import pytest
import torch

import serrate
from serrate.core import extension
from serrate.core.rows import join
from serrate.core.settings import Settings
from serrate.engine import tower_routes
from serrate.engine.retrieval.candidates import PairRoutes
from serrate.engine.retrieval.towers import Towers
from serrate.engine.verifier import Finding, Verdict, Verifier
from tests.exports import assert_close
from tests.repository.following import Following
from tests.repository.items import shop
from tests.repository.items.shop import ITEMS, USER, eager
from tests.servers import serving

pytestmark = pytest.mark.skipif(bool(extension.NO_KERNELS), reason=str(extension.NO_KERNELS))

RULES = "[features]\nitem.fallback_id = 23\nsize.default = 1"
NEW, UNKNOWN = {"item": 20, "tags": [2], "size": [3.0, 4.0]}, {"item": 23, "tags": [], "size": [1.0, 1.0]}
CHANGED = [ITEMS[0] | {"size": [-2.0, 5.0]}, *ITEMS[1:], NEW]


def write_deltas(folder):
    """Gives the model as it then is, with `CHANGED` as its items."""
    model = shop.model()
    serrate.export_delta(folder / "deltas/1", items=pd.DataFrame([CHANGED[0], NEW]))
    rows = {"tags.weight": ([2], torch.full((1, 16), 0.5)), "items.weight": ([6], torch.ones(1, 16))}
    serrate.export_delta(folder / "deltas/2", rows | {"history.weight": ([2], torch.ones(1, 16))})
    model.tags.weight.data[2], model.items.weight.data[6], model.history.weight.data[2] = 0.5, 1, 1
    return model


def keys_of(items):
    return {"item": [item["item"] for item in items]}


def assert_scores(found, expected):
    for name, scores in expected.items():
        assert_close(found[name], scores)


def test_held_values_serve_only_whole_items_of_the_present_revision(archive, tmp_path, monkeypatch):
    def check(items, module=None, held=True, **request):
        used.clear()
        assert_scores(following.predict(**{"shared": USER} | request), eager(items, module))
        assert bool(used) == held

    following = Following(shop.write_shop(archive, tmp_path, RULES), Settings(device="cpu", backend="native"))
    used, with_sides = [], PairRoutes.with_sides
    monkeypatch.setattr(PairRoutes, "with_sides", lambda *given: used.append(1) or with_sides(*given))
    check(ITEMS[::-1], inputs=keys_of(ITEMS[::-1]))
    tags = [[8], *[None] * (len(ITEMS) - 1)]
    check([ITEMS[0] | {"tags": [8]}, *ITEMS[1:]], held=False, inputs=keys_of(ITEMS) | {"tags": tags})
    check([*ITEMS, UNKNOWN], held=False, inputs=keys_of([*ITEMS, {"item": 999}]))
    aged = [item | {"age": at / 9} for at, item in enumerate(ITEMS)]
    inputs = keys_of(ITEMS) | {"age": [item["age"] for item in aged]}
    check(aged, held=False, inputs=inputs, shared={"history": USER["history"]})

    used.clear()
    other, decode = {"history": [7], "age": 2.0}, following.model.decoder.decode_objects
    parts = [decode({"shared": user, "inputs": keys_of(own)}).rows for user, own in [(USER, ITEMS), (other, ITEMS[9:])]]
    expected = eager([*ITEMS, *(item | other for item in ITEMS[9:])])
    assert_scores({name: own.values for name, own in following.engine.score(join(parts)).items()}, expected)
    assert used

    model = write_deltas(tmp_path)
    assert not following.apply_deltas()
    check(CHANGED, model, inputs=keys_of(CHANGED))
    check([*CHANGED, UNKNOWN], model, held=False, inputs=keys_of([*CHANGED, {"item": 999}]))

    shutil.rmtree(tmp_path / "deltas")
    shop.write_items(tmp_path, ITEMS[::-1])
    following.rebuild()
    check(ITEMS, inputs=keys_of(ITEMS))
    assert_close(following.engine.score(parts[0])["dot"].values, eager()["dot"])  # it names the old file's rows


def test_held_values_serve_a_catalogue_of_more_items_than_a_request_may_have_rows(archive, tmp_path, monkeypatch):
    monkeypatch.setattr(Towers, "is_product", lambda *_: False)  # as with a ranker whose sides meet in an MLP
    settings = Settings(device="cpu", backend="native", max_rows=len(ITEMS) - 1)
    following = Following(shop.write_shop(archive, tmp_path, RULES), settings)
    assert following.engine.retriever().candidates
    assert_scores(following.predict(shared=USER, inputs=keys_of(ITEMS[1:])), eager(ITEMS[1:]))


def test_held_values_are_not_used_once_the_native_engine_has_given_other_scores(archive, tmp_path, monkeypatch):
    def check(verifier, choice, real=Verifier.check):
        if choice.recipe == "native":
            verifier.findings[choice] = Finding(Verdict.WRONG, "planted")
        return real(verifier, choice)

    monkeypatch.setattr(Verifier, "check", check)
    monkeypatch.setattr(tower_routes, "_is_clearly_quicker", lambda *_: True)
    settings = Settings(device="cpu", cache_dir=tmp_path / "cache")
    following = Following(shop.write_shop(archive, tmp_path, RULES), settings)
    assert following.engine.retriever().candidates is None
    assert_scores(following.predict(shared=USER, inputs=keys_of(ITEMS)), eager())


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["whole", "split"])
def test_a_server_follows_deltas_and_what_a_request_overrides(archive, tmp_path, layout):
    def scores(**inputs):
        return server.client.post("/predict", json={"shared": USER, "inputs": inputs}).json()["outputs"]

    shop.write_shop(archive, folder := tmp_path / "shop/1", RULES)
    flags = "--device", "cpu", "--poll-seconds", 0.05, "--backend", "native", "--workers", 1, "--batch-rows", 24
    with serving(tmp_path, *flags, "--layout", layout, command=(sys.executable, "-m", "serrate")) as server:
        assert "from the items' held values" in server.output
        assert_scores(scores(**keys_of(ITEMS)), eager())
        model = write_deltas(folder)
        server.wait_for(lambda: (server.client.get("/models/shop").json()["delta"] or {}).get("applied") == 2)
        assert_scores(scores(**keys_of(CHANGED)), eager(CHANGED, model))
        assert_scores(scores(**keys_of([{"item": 999}, *CHANGED])), eager([UNKNOWN, *CHANGED], model))
        sizes = [*[None] * len(ITEMS), [0.0, 9.0]]
        assert_scores(scores(**keys_of(CHANGED), size=sizes), eager([*CHANGED[:-1], NEW | {"size": sizes[-1]}], model))
