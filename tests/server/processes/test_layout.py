from collections import Counter

import pytest

from serrate.core.settings import Settings
from serrate.errors import ConfigError
from serrate.server.processes import layout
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


@pytest.mark.parametrize(
    ("cpus", "gpus", "fronts", "threads"),
    [
        (16, 1, 8, 8),
        (96, 6, 8, 8),
        (128, 8, 8, 8),
        (224, 8, 8, 20),
        (64, 6, 5, 5),
        (32, 8, 2, 2),
        (4, 8, 1, 1),
    ],
)
def test_each_gpu_gets_the_same_fronts_and_threads_from_its_share_of_the_cores(cpus, gpus, fronts, threads):
    specs = lay_out(Settings(), cpus, gpus)
    engines = [(spec.settings.device, spec.settings.threads) for spec in specs if spec.role == "engine"]
    assert engines == [(f"cuda:{n}", threads) for n in range(gpus)]
    assert Counter(spec.engine for spec in specs if spec.role == "front") == {
        f"engine-{n}": fronts for n in range(gpus)
    }


def test_each_gpu_gets_the_same_number_of_whole_workers():
    specs = lay_out(Settings(layout="whole"), 16, 6)
    assert Counter(spec.settings.device for spec in specs) == {f"cuda:{n}": 2 for n in range(6)}


@pytest.fixture
def torch_is(tmp_path, monkeypatch):
    """A host with a driver. Its torch is the given code, which a child finds only through this process's `sys.path`."""
    monkeypatch.setattr(layout, "DRIVER_NODES", [tmp_path])
    monkeypatch.syspath_prepend(tmp_path)
    return (tmp_path / "torch.py").write_text


@pytest.mark.parametrize("gpus", [0, 6])
def test_the_probe_counts_with_the_torch_that_the_children_will_import(torch_is, gpus):
    torch_is(
        "import atexit, types\n"
        "atexit.register(print, 'a library says goodbye', 3)\n"
        "Tensor = device = str\n"
        f"cuda = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: {gpus})"
    )
    assert count_gpus("auto") == gpus


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise OSError('libcudart.so.13 is missing')", r"status 1 \(OSError: libcudart.so.13 is missing\)"),
        ("import os, signal; os.kill(os.getpid(), signal.SIGKILL)", "was killed by SIGKILL"),
        ("import os; os.write(1, b'\\xff 8'); os._exit(0)", r"gave no count \(. 8\)"),
        ("import time; time.sleep(60)", "gave no answer in 0.1 s"),
    ],
)
def test_a_failed_probe_is_an_error_with_its_cause(torch_is, monkeypatch, code, cause):
    torch_is(code)
    if "sleep" in code:
        monkeypatch.setattr(layout, "PROBE_SECONDS", 0.1)
    with pytest.raises(ConfigError, match=cause):
        count_gpus("auto")
    assert count_gpus("cpu") == 0
