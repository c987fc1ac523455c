"""What `torch.get_device_module` gives for the stand-in: the part of `torch.cuda` that serrate uses."""

from contextlib import contextmanager, nullcontext

from tests.gpu.stand_in.memory import TOTAL, free_bytes
from tests.gpu.stand_in.streams import (
    CUDAGraph,
    Event,
    Stream,
    current_stream,
    default_stream,
    empty_cache,
    graph_pool_handle,
    memory_reserved,
    require_sound,
    set_stream,
    synchronize,
)

__all__ = [
    "CUDAGraph",
    "Event",
    "Stream",
    "current_stream",
    "default_stream",
    "empty_cache",
    "graph_pool_handle",
    "memory_reserved",
    "synchronize",
]


@contextmanager
def stream(chosen):
    before = current_stream()
    set_stream(chosen or before)
    try:
        yield
    finally:
        set_stream(before)


def is_current_stream_capturing():
    return current_stream().queue.graph is not None


def device(chosen):
    return nullcontext()


def set_device(chosen):
    """There is only one."""


def mem_get_info(device=None):
    require_sound()
    return free_bytes(), TOTAL


def get_device_name(device=None):
    return "Stand-in"


def get_device_capability(device=None):
    return 8, 0


def device_count():
    return 1


def current_device():
    return 0


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def manual_seed_all(seed):
    """It draws from the CPU's generator."""
