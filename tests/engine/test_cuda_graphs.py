import pytest
import torch

from serrate.engine.cuda_graphs import Replay, buckets_for, record_on_gpu
from serrate.signature import Shapes


def record_on_cpu(work):
    """Like a CUDA graph, it reads and writes only the memory that it was recorded with."""
    results = work()
    return lambda: [old.copy_(new) for old, new in zip(results, work(), strict=True)], results


def test_buckets_stay_within_the_sizes_that_the_model_takes():
    assert buckets_for(Shapes(2, 100)) == [2, 8, 32, 100]
    assert buckets_for(Shapes(4, 4)) == [4]


@pytest.mark.parametrize(
    ("device", "record"), [("cpu", record_on_cpu), pytest.param("cuda", record_on_gpu, marks=pytest.mark.gpu)]
)
def test_any_batch_is_padded_to_a_bucket_and_what_earlier_ones_left_never_shows(device, record):
    sizes = []

    def function(table, x, ids):
        sizes.append(len(x))
        return [table[ids] + x.sum(1)]

    table = torch.rand(9, device=device)
    blanks = [torch.zeros(32, 3, device=device), torch.zeros(32, dtype=torch.int64, device=device)]
    replay = Replay(function, [table], blanks, [1, 8, 32], record)
    for rows in (32, 1, 5, 9, 8, 2, 33):
        x, ids = torch.rand(rows, 3, device=device), torch.randint(9, (rows,), device=device)
        torch.testing.assert_close(replay(table, x, ids)[0], table[ids] + x.sum(1))
        x.fill_(torch.nan)
        replay(table, x, ids)
    assert set(sizes) == {1, 8, 32, 33}
