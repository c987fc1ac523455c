"""Choosing a device, asking after it, and getting weights onto it."""

import importlib
import logging
import re
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial

import torch
from torch import Tensor

from serrate.core.host import CACHES
from serrate.engine.placement import Memory
from serrate.errors import ConfigError

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
CAPTURE_LOCK = threading.Lock()
"""Held while a CUDA graph is captured. torch can't give memory back to the driver meanwhile."""
_CHUNK_BYTES = 16 << 20
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # for each major version of CUDA


def choose_device(name: str, gpus: int) -> torch.device:
    """The device that `auto`, `cpu`, `cuda` or `cuda:N` means on a host with that many `gpus`."""
    if name == "cpu" or (name == "auto" and not gpus):
        return CPU
    match = re.fullmatch(r"auto|cuda(?::([0-9]{1,3}))?", name)
    if not match:
        raise ConfigError(f"{name!r} is not a device: use auto, cpu, cuda or cuda:N")
    index = int(match[1] or 0)
    if not gpus:
        raise ConfigError(f"device {name!r} was asked for, but {why_no_gpu()}: use --device cpu, or another host")
    if index >= gpus:
        raise ConfigError(f"device {name!r} was asked for, but this host has cuda:0 to cuda:{gpus - 1}")
    return torch.device("cuda", index)


def count_gpus() -> int:
    """Those that work. `device_count` alone asks NVML, which also counts those whose driver is too old."""
    with warnings.catch_warnings(action="ignore"):  # `why_no_gpu` says it better
        return torch.cuda.device_count() if torch.cuda.is_available() else 0


def why_no_gpu() -> str:
    """Where `count_gpus` gives none."""
    if not torch.version.cuda:
        return "this build of torch has no CUDA support"
    if not torch.cuda.device_count():
        return "torch sees no GPU"
    needed = _OLDEST_DRIVERS.get(torch.version.cuda.partition(".")[0])
    driver = f"NVIDIA's driver {needed} or newer" if needed else "a driver that is as new"
    return f"CUDA does not start on this host's GPU, and torch's CUDA {torch.version.cuda} needs {driver}"


def device_named(name: str) -> torch.device:
    """On this host. It takes none of a GPU's memory."""
    return choose_device(name, 0 if name == "cpu" else count_gpus())


def gpu_name(device: torch.device) -> str:
    """Its model, such as `NVIDIA H100 80GB HBM3`. The CPU has none."""
    return "" if device == CPU else str(torch.get_device_module(device).get_device_name(device))


def set_up(name: str, threads: int | None, imports: Sequence[str]) -> torch.device:
    """What holds for the whole process, whatever the model. The device becomes this thread's current one."""
    for module in imports:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise ConfigError(f"can't import {module!r}: {error}") from error
    device = device_named(name)
    if threads:
        torch.set_num_threads(threads)
    if device != CPU:
        make_current(device)
        # TF32 changes scores. cuDNN's is on by default, and TORCH_ALLOW_TF32_CUBLAS_OVERRIDE turns on the other.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        CACHES[str(device)] = partial(_empty_cache, device)
    elif name == "auto" and torch.cuda.device_count():
        _warn_once(f"models run on the CPU, since {why_no_gpu()}")
    return device


def make_current(device: torch.device) -> None:
    """For this thread. Each starts on GPU 0, where its first call would open a context of some 500 MB."""
    if device != CPU:
        torch.get_device_module(device).set_device(device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Blocks until the copy is complete."""
    if device == CPU or not tensor.is_cpu:
        return tensor
    api = torch.get_device_module(device)
    with api.device(device), api.stream(api.default_stream(device)):
        return upload_into(torch.empty_like(tensor, device=device), tensor)


def upload_into(target: Tensor, source: Tensor) -> Tensor:
    """Likewise. A large tensor goes in pinned chunks, between which batches can pass."""
    device = target.device
    api = torch.get_device_module(device)
    # No engine serves or captures on the default stream. A new one is from a small pool, and may be an engine's too.
    with api.device(device), api.stream(stream := api.default_stream(device)):
        if source.nbytes <= _CHUNK_BYTES or not source.is_contiguous():
            target.copy_(source)
            stream.synchronize()
            return target
        pinned = torch.empty(count := _CHUNK_BYTES // source.itemsize, dtype=source.dtype, pin_memory=True)
        for part, place in zip(source.view(-1).split(count), target.view(-1).split(count), strict=True):
            place.copy_(pinned[: len(part)].copy_(part), non_blocking=True)
            stream.synchronize()
        return target


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def is_lost(device: torch.device) -> bool:
    """A CUDA fault is sticky: after one, every call on the device fails."""
    if device != CPU:
        api = torch.get_device_module(device)
        try:
            api.default_stream(device).synchronize()  # a wait for the whole device would break another's capture
        except RuntimeError:
            return True
    return False


def gpu_memory(device: str | torch.device) -> tuple[int, int]:
    """The bytes in use, by any process, and the bytes in all."""
    free, total = torch.get_device_module(device).mem_get_info(device)
    return total - free, total


def free_memory(device: torch.device) -> int:
    """Once torch has given back what it holds unused."""
    _empty_cache(device)
    used, total = gpu_memory(device)
    return total - used


def memory_of(device: torch.device) -> Memory:
    return Memory(free_memory(device), gpu_memory(device)[1])


def has_room(device: torch.device, needed: int) -> bool:
    """It has torch give memory back only where it must, since that holds up the batches that run."""
    used, total = gpu_memory(device)
    return needed <= Memory(total - used, total).room_for_tables() or needed <= memory_of(device).room_for_weights


def _empty_cache(device: torch.device) -> None:
    api = torch.get_device_module(device)
    with CAPTURE_LOCK, suppress(RuntimeError), api.device(device):  # a fault is for the engine to report
        api.empty_cache()


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
