import json
from dataclasses import replace

import jsonschema

from serrate.core.items.stored import Items
from serrate.core.items.table import NumberedTable
from serrate.core.settings import Settings
from serrate.core.signature import DenseFeature, Output, Signature, SparseFeature
from serrate.serving.model import ModelInfo
from serrate.wire.feed import DocumentFeed
from serrate.wire.feed_schema import FeedSchema
from serrate.wire.oip.feed import TensorFeed
from serrate.wire.oip.request import read_head
from tests.serving.batching.toy import REPORT

ITEMS = Items((NumberedTable("item", 9, None, False),), ("columns",), ("scores",), is_declared=False)


def stage(*features):
    sparse, dense = (tuple(each for each in features if type(each) is kind) for kind in (SparseFeature, DenseFeature))
    signature = Signature(sparse, dense, (Output("scores", shape=(9,)),))
    return ModelInfo("stage", "1", signature, REPORT, items=ITEMS, searches=True)


class Reader:
    def __init__(self, info):
        self.decoder, self.tensors = info.decoder(Settings()), info.tensors()


def test_the_example_suits_stages_that_spell_one_feature_differently():
    seen, liked = SparseFeature("seen", ids=9), SparseFeature("liked", ids=9)
    stages = [stage(seen, replace(liked, weighted=True)), stage(liked, DenseFeature("seen", shape=(3,), dtype="int64"))]
    schema, readers = FeedSchema([[each] for each in stages]), list(map(Reader, stages))
    assert [each["name"] for each in schema.listed_inputs()] == ["liked_values", "liked_lengths", "seen"]
    spec, body = readers[0].decoder.spec, json.dumps({"inputs": schema.example_inputs()}).encode()
    for feed in (DocumentFeed({"shared": schema.example_user()}), TensorFeed(*read_head(spec, None, body), spec)):
        feed.require_known(readers)
        assert [len(feed.user(reader).rows) for reader in readers] == [1, 1]


def test_the_schema_admits_each_version_of_a_stage_and_the_example_goes_by_the_first():
    schema = FeedSchema([[stage(SparseFeature("seen", ids=9)), stage(SparseFeature("seen", ids=20))]])
    validator = jsonschema.Draft202012Validator(schema.request(needs_top_k=False))
    assert [validator.is_valid({"shared": {"seen": [id]}}) for id in (8, 19, 20)] == [True, True, False]
    assert validator.is_valid({"shared": schema.example_user()})
