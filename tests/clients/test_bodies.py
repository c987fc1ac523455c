"""Every kind of input, through the client's encoder and the server's decoder, arrives as the values that it held."""

import datetime
from types import MappingProxyType

import msgpack
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from serrate import errors
from serrate.core.signature import DenseFeature, Output, Shapes, Signature, SparseFeature
from serrate.wire.decode import Decoder
from serrate.wire.request import Encoding, Limits
from serrate_client import InvalidRequest
from serrate_client.bodies import encode_body

BIG = 2**62 + 1  # no float holds it
LISTS = [[4, BIG], [], [5]]
GRID = [[1, 2], [3, 4], [5, 6]]
INTS = pa.list_(pa.int64())


def decoded(feature, inputs, shared=None):
    """What the model would get for its only feature, as a list with a value per row."""
    is_sparse = isinstance(feature, SparseFeature)
    signature = Signature((feature,) * is_sparse, (feature,) * (not is_sparse), (Output("score"),), Shapes())
    body = encode_body(inputs, shared, 1 if shared else None, None)
    rows = Decoder(signature, Limits()).decode(body, Encoding.MSGPACK).rows
    if not is_sparse:
        return rows.dense[0].reshape(-1, *feature.shape).tolist()
    bags = np.split(rows.values, rows.lengths.cumsum())
    return [bags[bag].tolist() for bag in rows.index[:, 0]]


def ids(inputs, shared=None):
    return decoded(SparseFeature("f", None), inputs, shared)


def narrowed(padded, starts, lengths):
    return torch.nested.narrow(
        torch.tensor(padded), 1, torch.tensor(starts), torch.tensor(lengths), layout=torch.jagged
    )


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (LISTS, LISTS),
        ([np.array([4, BIG]), None, np.int8(5)], LISTS),
        ([torch.tensor([4, BIG]), range(0), pa.scalar([5])], LISTS),
        (np.array([1, BIG], ">i8"), [[1], [BIG]]),
        (np.arange(6, dtype=np.uint8)[::-3], [[5], [2]]),
        (np.asfortranarray(GRID), GRID),
        (np.array([2**64 - 1], np.uint64), [[-1]]),
        (np.array([3.0]), [[3]]),
        (np.array(["3", str(BIG)]), [[3], [BIG]]),
        (np.ma.array([7, BIG], mask=[True, False]), [[], [BIG]]),
        ({"values": np.array([4, BIG, 5]), "offsets": torch.tensor([0, 2, 2, 3])}, LISTS),
        (pd.Series([np.array([4, BIG]), pd.NA, [5]], index=[9, 3, 1]), LISTS),
        (pd.Series(LISTS, dtype=pd.ArrowDtype(INTS)), LISTS),
        (pd.Series([None, BIG], dtype="Int64"), [[], [BIG]]),
        (pd.array([1, BIG], dtype="UInt64"), [[1], [BIG]]),
        (pd.Series([None, "3"], dtype="string"), [[], [3]]),
        (pd.Categorical.from_codes([1, -1, 0], [BIG, 2]), [[2], [], [BIG]]),
        (pd.Index([1, BIG]), [[1], [BIG]]),
        (pd.DataFrame({"a": [BIG], "b": [2.0]}), [[BIG, 2]]),
        (pa.array([None, BIG]), [[], [BIG]]),
        (pa.array([BIG, None, BIG]).dictionary_encode(), [[BIG], [], [BIG]]),
        (pa.array([["4", "2"], None]), [[4, 2], []]),
        (pa.array([[], None]), [[], []]),
        (pa.chunked_array([], INTS), []),
        (pa.array([{"values": [4]}, None]), [[4], []]),
        (pa.ListArray.from_arrays([0, 2, 3, 4], [4, BIG, 99, 5], mask=pa.array([False, True, False])), LISTS),
        (pa.array([[0, 0], *GRID], pa.list_(pa.int32(), 2))[1:], GRID),
        (pa.array([[0, 0], None, [1, 2]], pa.list_(pa.int32(), 2))[1:], [[], [1, 2]]),
        (torch.tensor(GRID).T, [[1, 3, 5], [2, 4, 6]]),
        (torch.nested.nested_tensor_from_jagged(torch.tensor([4, BIG, 5]), torch.tensor([0, 2, 2, 3])), LISTS),
        (narrowed([[9, 4, BIG], [9, 9, 9], [5, 9, 9]], [1, 2, 0], [2, 0, 1]), LISTS),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_sparse_column_keeps_its_ids(column, expected):
    assert ids({"f": column}) == expected


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(st.lists(st.none() | st.lists(st.integers(0, 2**63 - 1), max_size=3), max_size=4), max_size=3),
    st.sampled_from([INTS, pa.large_list(pa.uint64())]),
    st.integers(0, 2),
)
def test_arrow_lists_keep_their_ids_however_they_are_chunked_and_sliced(chunks, kind, skipped):
    column = pa.chunked_array([pa.array(chunk, kind)[skipped:] for chunk in chunks], kind)
    assert ids({"f": column}) == [row or [] for chunk in chunks for row in chunk[skipped:]]


@pytest.mark.parametrize(
    "column",
    [
        np.array(GRID, ">f4"),
        pd.Series([np.array(row, np.float32) for row in GRID]),
        pd.DataFrame(GRID),
        pd.DataFrame(GRID).astype({0: "Float32"}),
        pa.chunked_array([GRID[:1], GRID[1:]], pa.list_(pa.float64())),
        pa.array(GRID, pa.list_(pa.float32(), 2)),
        torch.tensor(GRID, dtype=torch.bfloat16, requires_grad=True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_dense_column_keeps_its_values(column):
    assert decoded(DenseFeature("f", (2,)), {"f": column}) == GRID


def test_nested_arrow_lists_are_a_dense_matrix_only_if_they_are_even():
    assert decoded(DenseFeature("f", (3, 2)), {"f": pa.array([GRID, GRID])}) == [GRID, GRID]
    with pytest.raises(errors.InvalidRequest, match="has shape"):
        decoded(DenseFeature("f", (3, 2)), {"f": pa.array([[[1, 2, 3], [4], [5, 6]]])})


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table, pa.record_batch])
def test_a_table_is_its_columns(table):
    assert ids(table({"f": LISTS})) == LISTS


def test_a_frame_with_no_columns_still_has_its_rows():
    assert ids(pd.DataFrame(index=range(2))) == [[], []]


@pytest.mark.parametrize("make", [np.array, torch.tensor, pd.Series, pa.array, tuple])
def test_any_array_may_be_one_rows_value(make):
    assert ids([MappingProxyType({"f": make([4, BIG])})]) == ids({}, {"f": make([4, BIG])}) == [[4, BIG]]


def test_what_lies_in_a_hole_is_not_sent():
    hole = int.from_bytes(b"private!", "little")
    assert b"private!" not in encode_body({"f": narrowed([[hole, 1], [2, hole]], [1, 0], [1, 1])}, None, None, None)


@pytest.mark.parametrize(
    "column",
    [
        np.array([1.5]),
        np.array([True]),
        pd.Series([1, None]),
        pd.Series([[1], np.nan]),
        pd.Series([float(BIG)]),
        pa.array([[1, None], [2]]),
        pa.array([[1.0, np.nan], [2.0]]),
        torch.tensor([0.5]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_no_id_does_not_become_one(column):
    with pytest.raises(errors.InvalidRequest, match="expected an integer"):
        ids({"f": column})


def looped():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("inputs", "path", "cause"),
    [
        ([{"f": 1}, {"f": [2, 2**64]}], "instances[1].f[1]", "64 bits"),
        ([{"f": {1, 2}}], "instances[0].f", "type set"),
        ([{"f": np.timedelta64(1, "ns")}], "instances[0].f", "timedelta64"),
        ([{"f": narrowed([[1, 2], [3, 4]], [0, 1], [1, 1])}], "instances[0].f", "whole column"),
        ({"f": np.array([1], "datetime64[ns]")}, "inputs.f", "datetime64"),
        ({"f": np.array([1j])}, "inputs.f", "complex"),
        ({"f": pd.Series([1, datetime.date.min])}, "inputs.f[1]", "type date"),
        ({"f": pa.array([1], pa.date32())}, "inputs.f[0]", "type date"),
        ({"f": narrowed([[1, 2], [3, 4]], [0, 1], [1, 2])}, "inputs.f", "do not fit"),
        ({"f": looped()}, "inputs.f" + "[0]" * 6, "recursion"),
        (pd.DataFrame([[1, 2]], columns=["f", "f"]), "inputs.f", "2 columns"),
        (np.ones(3), "inputs", "found ndarray"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_sent_is_refused_with_its_place(inputs, path, cause):
    with pytest.raises(InvalidRequest, match=cause) as caught:
        encode_body(inputs, None, None, None)
    assert (caught.value.path, caught.value.status) == (path, None)


def test_a_filter_takes_sets_and_dates():
    filter = {"genre": {"not": {"art"}}, "added": {"min": datetime.date(2026, 1, 2)}, "item": np.array([1, 2])}
    assert msgpack.unpackb(encode_body(None, None, None, None, filter=filter)) == {
        "packed": True,
        "filter": {"genre": {"not": ["art"]}, "added": {"min": "2026-01-02"}, "item": [1, 2]},
    }


def test_a_request_with_nothing_in_it_is_refused():
    with pytest.raises(InvalidRequest, match="found NoneType"):
        encode_body(None, None, None, None, top_k=None)
