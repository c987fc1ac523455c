import pytest

from serrate.engine.device import choose_device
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
