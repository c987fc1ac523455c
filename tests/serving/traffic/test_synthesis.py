from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serrate.cli.replay.bodies import write_bodies
from serrate.cli.replay.target import described
from serrate.core.chunks import Budget
from serrate.core.collate import collate
from serrate.core.profile import Dense, Profile, RequestKind, Sparse
from serrate.core.report import Report
from serrate.core.rules import FeatureRules
from serrate.core.settings import Settings
from serrate.core.signature import DenseFeature, IdCount, Shapes, Signature, SparseFeature
from serrate.core.vocabulary import Vocabulary
from serrate.serving.description import describe
from serrate.serving.model import ModelInfo
from serrate.serving.traffic.synthesis import Synthesizer
from serrate.wire.decode import Decoder
from serrate.wire.request import Encoding, Limits
from tests.cli.replay.toy import SIGNATURE, recorded, row

AWKWARD = Signature(
    (
        SparseFeature("a", 7, weighted=True, kjt="kjt", key="a"),
        SparseFeature("b", 1000, weighted=True, min_length=1, max_length=3, kjt="kjt", key="b"),
        SparseFeature("hash"),
        SparseFeature("narrow", dtype="int32"),
        SparseFeature("none", 0),
        SparseFeature("word", 2),
        SparseFeature("text", 50),
    ),
    (
        DenseFeature("half", (2, 2), "float16"),
        DenseFeature("brain", (), "bfloat16"),
        DenseFeature("slot", (1,), "int64", 3),
        DenseFeature("byte", (), "uint8"),
        DenseFeature("flag", (2,), "bool"),
    ),
)
NAMES = [feature.name for feature in (*AWKWARD.sparse, *AWKWARD.dense)]
RULES = {
    "word": FeatureRules(vocabulary=Vocabulary.of("xy")),
    "text": FeatureRules(hash="sha256", max_length=2, keep="last"),
}
SHAPES = [
    Shapes(),
    Shapes(2, 4, (IdCount("kjt", (0, 1), 2, 20), IdCount("hash", (2,), 0, 5))),
    Shapes(4, 4, (IdCount("kjt", (0, 1), 12, 12),), rows_independent=False),
]

ids = st.integers(-(2**63), 2**63 - 1) | st.integers(0, 10)
sizes = st.dictionaries(st.floats(0, 400), st.floats(0, 100), max_size=3)
sparse = st.builds(
    lambda ends, *rest: Sparse(*sorted(ends), 100, *rest),
    st.tuples(ids, ids),
    st.integers(0, 100),
    st.floats(0, 9),
    sizes,
)
dense = st.lists(ids | st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=2)
profiles = st.builds(
    lambda *parts: Profile(1, 0, 0, 0, 10, 1000, 10, *parts),
    st.lists(st.builds(RequestKind, st.sets(st.sampled_from([*NAMES, "gone"])).map(tuple), sizes), max_size=3),
    st.dictionaries(st.sampled_from(NAMES), sparse),
    st.dictionaries(st.sampled_from(NAMES), dense.map(lambda ends: Dense(*sorted(ends)))),
)


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(st.none() | profiles, st.sampled_from(SHAPES), st.booleans())
def test_whatever_the_profile_says_the_server_takes_every_request(profile, shapes, packed):
    signature, limits = replace(AWKWARD, shapes=shapes), Limits(max_rows=50, max_ids=3000)
    report = Report("cpu", "fused", "", (), 0, "", ())
    info = ModelInfo("m", "1", signature, report, RULES)
    page = describe(SimpleNamespace(**vars(info), info=info, limits=limits))
    model, decoder = described(msgspec.json.decode(msgspec.json.encode(page))), Decoder(signature, limits, RULES)
    for body in write_bodies(Synthesizer(model.signature, model.limits, profile), model, 3, packed):
        request = decoder.decode(body, Encoding.MSGPACK if packed else Encoding.JSON)
        assert ("text", "max_length") not in (request.rule_uses or {})
        for piece in Budget(signature, Settings()).cut(request.rows) if len(request.rows) else ():
            assert len(collate([piece.take()], signature).rows) >= shapes.min_rows


def made_from(profile, count=2000, seed=0):
    synthesizer = Synthesizer(SIGNATURE, Limits(), profile, seed)
    return [synthesizer.request() for _ in range(count)]


@pytest.fixture(scope="module")
def original():
    """Long shared histories for many rows, among short own ones for one row. Histories are skewed, and items not."""
    rng, requests = np.random.default_rng(0), []
    for at in range(1200):
        history = (10 + rng.zipf(1.3, rng.integers(100, 300) if at % 4 == 0 else rng.integers(3)) % 50_000).tolist()
        items = [{"item": item, "price": [2, 5]} for item in rng.integers(100, 400, 40).tolist()]
        one = {"instances": [row(history, [items[0]["item"]], [3, 3])]}
        requests.append(one if at % 4 else {"shared": {"history": history}, "instances": items})
    return recorded(requests)


def test_replayed_traffic_has_the_profile_that_it_was_made_from(original):
    def shares(profile):
        found = [
            profile.ids / profile.requests,
            *(sum(kind.rows.values()) / profile.requests for kind in profile.kinds),
        ]
        return found + [seen.empty / sum(seen.lengths.values()) for seen in profile.sparse.values()]

    again = recorded(made_from(original))
    assert shares(again) == pytest.approx(shares(original), rel=0.15)
    assert [(kind.shared, *kind.rows) for kind in again.kinds] == [((), 1), (("history",), 40)]
    assert 2 <= again.dense["price"].smallest < again.dense["price"].largest <= 5
    for name, seen in again.sparse.items():
        was = original.sparse[name]
        assert was.smallest <= seen.smallest < seen.largest <= was.largest
        assert seen.matches / seen.pairs == pytest.approx(was.matches / was.pairs, rel=0.3)
    assert again.sparse["history"].matches / again.sparse["history"].pairs > 0.05


def test_a_sample_that_misjudged_the_long_lists_is_corrected_by_the_exact_count():
    sparse = {"history": Sparse(0, 9, lengths={10: 9, 500: 1}), "item": Sparse(0, 9, lengths={1: 10})}
    requests = made_from(Profile(1, 0, 0, 0, 1000, 150_000, 10, [RequestKind((), {1: 1000})], sparse, {}))
    assert np.mean([len(rows.values) for rows in requests]) == pytest.approx(150, rel=0.1)
    assert {tuple(rows.lengths) for rows in requests} == {(10, 1), (500, 1)}


def test_the_seed_decides_the_requests(original):
    first, same, other = ([rows.values.tolist() for rows in made_from(original, 20, seed)] for seed in (1, 1, 2))
    assert first == same != other
