import numpy as np
import pytest
import torch

from serrate.engine.device import Staging, choose_device
from serrate.errors import ConfigError


@pytest.mark.parametrize(
    ("name", "gpus", "device"),
    [("auto", 0, "cpu"), ("auto", 2, "cuda:0"), ("cpu", 2, "cpu"), ("cuda", 1, "cuda:0"), ("cuda:1", 2, "cuda:1")],
)
def test_a_device_name_picks_the_gpu_where_there_is_one(name, gpus, device):
    assert str(choose_device(name, gpus)) == device


@pytest.mark.parametrize(
    ("name", "gpus", "words"),
    [("cuda", 0, "use --device cpu"), ("cuda:2", 2, "has cuda:0 to cuda:1"), ("gpu", 1, "'gpu' is not a device")],
)
def test_a_device_that_is_not_there_is_a_clear_error(name, gpus, words):
    with pytest.raises(ConfigError, match=words):
        choose_device(name, gpus)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_staged_arrays_arrive_whole_in_one_buffer_as_batches_grow_and_shrink(device):
    staging, rng = Staging(torch.device(device)), np.random.default_rng(0)
    batches = []
    for rows in (3, 500, 1):
        arrays = [rng.integers(0, 2, (rows, 3)).astype(dtype) for dtype in ("bool", "int64", "float16", "int32")]
        arrays.insert(1, np.empty(0, np.int64))
        batches.append((arrays, *staging.send(arrays)))
    for arrays, tensors, receive in batches:  # each is used only after the next has been sent
        receive()
        assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1
        for tensor, array in zip(tensors, arrays, strict=True):
            assert tensor.device == torch.device(device)
            np.testing.assert_array_equal(tensor.cpu().numpy(), array, strict=True)
