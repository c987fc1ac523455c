"""Both clients against the demo's retrieval model, ranker and pipeline."""

import pytest

import serrate_client as sc
from tests.servers import serving

pytestmark = pytest.mark.slow

USER = {"history": [13, 23, 53]}


@pytest.fixture(scope="module")
def demo():
    with serving("--demo-feed", "--workers", 1) as server:
        yield server


def test_a_feed_is_the_retrieval_and_then_the_ranking(demo, connect):
    predict, narrow = connect(demo.url, timeout=60), {"filter": {"genre": {"crime", "art"}}, "exclude": USER["history"]}
    found = predict(shared=USER, items="all", top_k=100, model="retrieval", **narrow)["items"]
    ranked = predict({"item": found}, shared=USER, top_k=5)
    feed = predict(shared=USER, top_k=5, model="feed", route_key="ann", explain=True, **narrow)
    assert {key % 10 for key in found.tolist()} <= {0, 3}
    assert feed["items"].tolist() == ranked["items"].tolist() == found[ranked["indices"]].tolist()
    assert feed["model_inputs"]["item"] == [[key] for key in feed["items"].tolist()]
    assert feed["click"] == pytest.approx(ranked["click"])


def test_a_blend_and_a_filter_apply_to_candidates(demo, connect):
    predict, candidates = connect(demo.url, timeout=60), {"item": [73, 78, 83]}
    worst = predict(candidates, shared=USER, top_k=3, rank_by={"click": -1}, filter={"item": {"not": [83]}})
    assert (worst["indices"].tolist(), worst["items"].tolist()) == ([1, 0], [78, 73])
    with pytest.raises(sc.InvalidRequest) as caught:
        predict(shared=USER, top_k=3, model="feed", filter={"colour": "red"})
    assert caught.value.path == "filter.colour"
