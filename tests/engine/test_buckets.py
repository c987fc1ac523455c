from itertools import pairwise

import numpy as np
import pytest
import torch

from serrate.core.rows import join, with_lengths
from serrate.core.signature import DenseFeature, Shapes, Signature, SparseFeature
from serrate.engine.backends import Blank, Ragged
from serrate.engine.buckets import bucket_of, buckets_for, padded
from serrate.engine.staging import InputBuffer, pack, unpack


def test_buckets_stay_within_the_sizes_that_the_model_takes():
    assert buckets_for(Shapes(2, 100), 4096) == (2, 4, 8, 16, 32, 40, 48, 56, 64, 80, 96, 100)
    assert buckets_for(Shapes(4, 4), 4096) == (4,)
    assert buckets_for(Shapes(), 5) == (1, 2, 4, 5)


def test_past_32_rows_padding_adds_less_than_a_quarter():
    buckets = buckets_for(Shapes(), 4096)
    assert all(high < 1.25 * (low + 1) for low, high in pairwise(buckets) if low >= 32)
    assert [bucket_of(rows, buckets) for rows in (1, 33, 4096, 4097)] == [1, 40, 4096, None]


def test_padding_copies_a_real_row_and_adds_no_ids_nor_changes_a_requests_first_row():
    signature = Signature((SparseFeature("f"),), (DenseFeature("x", (2,), "float32"),))
    rows = join([with_lengths(signature, np.array(lengths)) for lengths in ([[1], [2]], [[3]])])
    rows.dense[0][:] = np.arange(6).reshape(3, 2)
    longer = padded(rows, 5, 1, by_request=True)
    assert longer.values is rows.values
    assert longer.lengths[longer.index].ravel().tolist() == [1, 2, 3, 2, 2]
    assert longer.dense[0][:, 0].tolist() == [0, 2, 4, 2, 2]
    assert longer.requests == [0, 0, 2, 3]
    assert longer.first_rows().dense[0][:, 0].tolist() == [0, 0, 0, 4]


@pytest.mark.parametrize("seed", range(5))
def test_a_parcel_arrives_whole_and_its_fixed_places_ignore_the_number_of_ids(seed):
    rng, keys = np.random.default_rng(seed), set()
    for count in (0, int(rng.integers(1, 500)), 3):
        ids, weights = rng.integers(0, 99, count), rng.random(count, np.float32)
        lengths, varying, mask = rng.integers(0, 9, min(count, 12)), ids.astype(np.int32), rng.random((4, 3)) < 0.5
        blank = Blank((4, 2), np.dtype(np.float32), lambda into: into.fill(7))
        read = [[varying, None, 5], [mask, Ragged((ids, weights)), Ragged((lengths,), 4), blank], [mask]]
        packed = InputBuffer(read, [False, True, True], 12)
        buffer = torch.full((packed.size + 64,), 255, dtype=torch.uint8)
        packed.write(buffer.numpy())
        keys.add(packed.key)
        first, (sent_mask, tail, sent_lengths, filled), (again,) = (packed.tensors(at, buffer) for at in range(3))
        assert [first[0].tolist(), *first[1:]] == [ids.tolist(), None, 5]
        assert sent_mask.tolist() == mask.tolist()
        assert again.data_ptr() == sent_mask.data_ptr()
        assert tail[:count].tolist() == ids.tolist()
        assert tail[count:].view(torch.float32)[:count].tolist() == weights.tolist()
        assert (len(sent_lengths), sent_lengths[: len(lengths)].tolist()) == (12, lengths.tolist())
        assert filled.tolist() == [[7, 7]] * 4
    assert len(keys) == 1


def test_results_of_any_dtype_and_stride_come_back_in_one_run_of_bytes():
    x = torch.arange(6.0).view(1, 6)
    results = [x > 2, x[:, 3], x.bfloat16().t(), x.long().sum(), x[:0], x.half().expand(3, 6)]
    packed, places = pack(*results)
    found = unpack(packed.numpy().copy(), places)
    assert [each.tolist() for each in found] == [each.tolist() for each in results]
    assert all(each.flags.aligned for each in found)
