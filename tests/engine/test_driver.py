"""A host whose GPU shows in NVML, but whose driver is too old for torch's CUDA."""

import pytest
import torch

from serrate.engine import device
from serrate.engine.backends.inductor import missing_tools
from serrate.errors import ConfigError


@pytest.fixture
def old_driver(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    device._warn_once.cache_clear()


def test_auto_falls_back_to_the_cpu_with_one_warning_that_names_the_driver(old_driver, caplog):
    assert device.count_gpus() == 0
    assert [device.set_up("auto", None, ()) for _ in range(2)] == [device.CPU] * 2
    assert ["580" in message for message in caplog.messages] == [True]


def test_cuda_is_an_error_that_names_the_driver(old_driver):
    with pytest.raises(ConfigError, match="driver 580 or newer"):
        device.set_up("cuda", None, ())


def test_compiling_for_a_gpu_needs_the_toolkits_headers(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "true")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr("serrate.engine.backends.inductor.find_spec", lambda name: name)
    (tmp_path / "include/crt").mkdir(parents=True)
    assert missing_tools(device.CPU) is None
    for header in ("cuda.h", "cuda_runtime_api.h", "crt/host_defines.h"):
        assert header in missing_tools(torch.device("cuda"))
        (tmp_path / "include" / header).touch()
    assert missing_tools(torch.device("cuda")) is None
