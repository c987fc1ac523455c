import pytest

from serrate.core.settings import Settings
from serrate.server.processes.layout import count_gpus, lay_out


@pytest.mark.parametrize(
    ("settings", "cpus", "workers", "threads"),
    [
        ({}, 1, 1, 1),
        ({}, 2, 2, 1),
        ({}, 8, 8, 1),
        ({}, 64, 8, 7),
        ({"workers": 2}, 16, 2, 7),
        ({"threads": 3}, 4, 4, 3),
    ],
)
def test_whole_workers_share_the_cores(settings, cpus, workers, threads):
    specs = lay_out(Settings(**settings), cpus, gpus=0)
    assert [(spec.role, spec.settings.threads) for spec in specs] == [("worker", threads)] * workers


@pytest.mark.parametrize(
    ("settings", "gpus", "devices", "fed"),
    [
        ({}, 1, ["cuda:0"], [0, 0, 0, 0]),
        ({"device": "cuda"}, 2, ["cuda:0", "cuda:1"], [0, 1, 0, 1]),
        ({"workers": 1}, 3, ["cuda:0", "cuda:1", "cuda:2"], [0, 1, 2]),
        ({"device": "cuda:1", "workers": 2}, 4, ["cuda:1"], [0, 0]),
        ({"layout": "split", "device": "cpu", "workers": 2}, 4, ["cpu"], [0, 0]),
    ],
)
def test_each_device_has_one_engine_and_at_least_one_front(settings, gpus, devices, fed):
    specs = lay_out(Settings(**settings), 8, gpus)
    assert [spec.settings.device for spec in specs if spec.role == "engine"] == devices
    assert [spec.engine for spec in specs if spec.role != "engine"] == [f"engine-{n}" for n in fed]


def test_whole_workers_take_the_gpus_in_turn_unless_told_to_use_the_cpu():
    def devices(**settings):
        return [spec.settings.device for spec in lay_out(Settings(workers=3, **settings), 8, 2)]

    assert devices(layout="whole") == ["cuda:0", "cuda:1", "cuda:0"]
    assert devices(device="cpu") == ["cpu"] * 3
    assert count_gpus("cpu") == 0
