import asyncio

import pytest

from serrate.core.settings import Settings
from serrate.errors import ModelNotFound, NotReady
from serrate.repository.plan import Problem
from serrate.serving.catalogue import Catalogue
from serrate.serving.model import Model, ModelInfo
from serrate.wire.request import Encoding
from tests.serving.batching.toy import REPORT, ToyEngine, outcome_of, toy_signature


def model(name, version):
    signature = toy_signature()
    return Model.around(ModelInfo(name, version, signature, REPORT), ToyEngine(signature), Settings())


@pytest.fixture
def catalogue():
    catalogue = Catalogue(default="ads")
    catalogue.update({model("ads", "1"): 0.0, model("feed", "1"): 1.0, model("ads", "2"): 1.0}, [])
    return catalogue


@pytest.mark.parametrize(
    ("asked", "found"), [((), ("ads", "2")), (("feed",), ("feed", "1")), (("ads", "1"), ("ads", "1"))]
)
def test_a_request_is_answered_by_the_model_that_it_names(catalogue, asked, found):
    body = b'{"instances": [{"x": 1, "history": [4]}]}'
    model = catalogue.resolve(*asked)
    scored = asyncio.run(outcome_of(model, model.decoder.decode(body, Encoding.JSON)))
    assert (model.name, model.version, scored.scores["score"].values.tolist()) == (*found, [6])


@pytest.mark.parametrize(("asked", "offered"), [(("x" * 9999,), "ads, feed"), (("ads", "3"), "1, 2")])
def test_an_unknown_name_or_version_is_told_briefly_what_there_is(catalogue, asked, offered):
    with pytest.raises(ModelNotFound, match=f"^.{{,150}}{offered}$"):
        catalogue.resolve(*asked)


@pytest.mark.parametrize("tries", [1, 2])
def test_freeing_a_version_is_tried_again_while_something_still_holds_it(monkeypatch, tries):
    def release_memory():
        releases.append(1)
        if len(releases) == tries:
            held.clear()

    async def scenario():
        Catalogue().discard(held[0])
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})

    held, releases = [model("ads", "1")], []
    monkeypatch.setattr("serrate.serving.catalogue.RELEASE_PAUSES", (0, 0, 0))
    monkeypatch.setattr("serrate.serving.catalogue.release_memory", release_memory)
    asyncio.run(scenario())
    assert len(releases) == tries


def test_draining_fails_readiness_but_a_request_that_was_on_its_way_is_served(catalogue):
    assert not catalogue.not_ready
    catalogue.draining = True
    assert "shutting down" in catalogue.not_ready
    assert catalogue.resolve().name == "ads"


def test_a_request_that_names_no_model_is_not_guessed_at_even_where_only_one_of_two_loaded():
    catalogue = Catalogue()
    catalogue.update({model("ads", "1"): 1.0}, [Problem("feed", "1", "it is cut short")])
    with pytest.raises(ModelNotFound, match=r"ads, feed: use .* --default-model"):
        catalogue.resolve()
    with pytest.raises(NotReady, match="no version of 'feed'"):
        catalogue.resolve("feed")
