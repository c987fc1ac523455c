"""Choosing a device, and getting a batch onto it."""

import importlib
import re
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from serrate.errors import ConfigError
from serrate.rows import Array

CPU = torch.device("cpu")
_ALIGNMENT = 64


def choose_device(name: str, gpus: int) -> torch.device:
    """The device that `auto`, `cpu`, `cuda` or `cuda:N` means on a host with that many `gpus`."""
    if name == "cpu" or (name == "auto" and not gpus):
        return CPU
    match = re.fullmatch(r"auto|cuda(?::([0-9]{1,3}))?", name)
    if not match:
        raise ConfigError(f"{name!r} is not a device: use auto, cpu, cuda or cuda:N")
    index = int(match[1] or 0)
    if not gpus:
        why = "torch sees no GPU" if torch.version.cuda else "this build of torch has no CUDA support"
        raise ConfigError(f"device {name!r} was asked for, but {why}: use --device cpu, or a host with a GPU")
    if index >= gpus:
        raise ConfigError(f"device {name!r} was asked for, but this host has cuda:0 to cuda:{gpus - 1}")
    return torch.device("cuda", index)


def set_up(name: str, threads: int | None, imports: Sequence[str]) -> torch.device:
    """What holds for the whole process, whatever the model."""
    for module in imports:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise ConfigError(f"can't import {module!r}: {error}") from error
    device = choose_device(name, torch.cuda.device_count())
    if threads:
        torch.set_num_threads(threads)
    if device != CPU:
        torch.backends.cudnn.allow_tf32 = False  # on by default, and it changes scores
    return device


class Staging:
    """Packs a batch's arrays into one pinned buffer, and copies that on a stream of its own, beside the device's work.

    torch has stand-ins for streams and events on the CPU, where the tests run it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        # Streams come from a small pool for each priority, and one of the usual kind may be recording a CUDA graph.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else self._api.Stream()
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._copied = self._api.Event()

    def send(self, arrays: Sequence[Array]) -> tuple[list[Tensor], Callable[[], None]]:
        """The tensors, and what to call before using them. That makes the device wait, and not the host."""
        *starts, size = accumulate((-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays), initial=0)
        self._copied.synchronize()  # the batch before has left the buffer, though it may still be running
        if size > len(self._buffer):
            self._buffer = torch.empty(2 * size, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        host = self._buffer.numpy()
        for array, start in zip(arrays, starts, strict=True):
            host[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        with self._api.stream(self._stream):
            sent = self._buffer[:size].to(self._device, non_blocking=True, copy=True)
        self._copied = copied = self._api.Event()
        copied.record(self._stream)

        def receive() -> None:
            working = self._api.current_stream(self._device)
            copied.wait(working)
            if sent.is_cuda:
                sent.record_stream(working)  # or a later copy could get its memory while that stream still reads it

        return [
            sent[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
            for array, start in zip(arrays, starts, strict=True)
        ], receive


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def is_lost(device: torch.device) -> bool:
    """A CUDA fault is sticky: after one, every call on the device fails."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            return True
    return False


def gpu_memory(device: str) -> tuple[int, int]:
    """The bytes in use, by any process, and the bytes in all."""
    free, total = torch.cuda.mem_get_info(device)
    return total - free, total
