"""The peers' ONNX models get the same numbers as the eager models."""

import numpy as np
import pytest

from benchmarks.flattening import columns, flatten, parse
from benchmarks.tensors import Layout
from benchmarks.workloads import SHAPES, WORKLOADS


def documents_of(name, count):
    workload, draw = WORKLOADS[name], np.random.default_rng(0)
    shape = SHAPES[workload.model]
    return shape, [parse(workload.body(shape, draw)) for _ in range(count)]


@pytest.mark.parametrize(("name", "requests"), [("deepfm-1", 3), ("deepfm-200", 1), ("din-1", 3), ("din-200", 1)])
def test_an_unchanged_model_gets_its_own_columns(name, requests):
    shape, documents = documents_of(name, requests)
    layout, expected = Layout(shape), [columns(shape, document) for document in documents]
    feeds = layout.feeds(layout.stack(documents))
    assert feeds.keys() == expected[0].keys()
    for key, found in feeds.items():
        np.testing.assert_array_equal(found, np.concatenate([own[key] for own in expected]), strict=True)


@pytest.mark.parametrize(("name", "requests"), [("hstu-1", 3), ("hstu-200", 1)])
def test_the_tower_gets_each_history_once(name, requests):
    shape, documents = documents_of(name, requests)
    layout = Layout(shape)
    feeds = layout.feeds(layout.stack(documents))
    assert len(feeds["item_history"]) == requests
    expected = np.concatenate([columns(shape, document)["item_history"] for document in documents])
    np.testing.assert_array_equal(feeds["item_history"][feeds["owner"]], expected)


@pytest.mark.parametrize(("name", "requests"), [("point", 3), ("ranking", 2), ("packed", 1), ("kjt", 1)])
def test_a_dlrm_gets_one_id_for_each_row_and_key(name, requests):
    shape, documents = documents_of(name, requests)
    tensors, expected = Layout(shape).stack(documents), flatten(shape.keys, documents)
    np.testing.assert_array_equal(tensors["ids"].T.ravel(), expected.values, strict=True)
    np.testing.assert_array_equal(tensors["dense"], expected.dense, strict=True)
