"""The CPU and memory that this process may use, which in a container is often far less than the host has."""

import ctypes
import gc
import math
import os
import platform
import re
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
CACHES: dict[str, Callable[[], None]] = {}
"""For each device in use, what gives its unused memory back. They register here, so that callers need no torch."""


def child_environment() -> dict[str, str]:
    """In which a child finds every module that this process does, such as those of `--import`."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [*sys.path, os.environ.get("PYTHONPATH")]))}


def usable_cpus(cgroup: Path = CGROUP) -> int:
    """The cores that it may run on, or its quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups v2, then v1
        with suppress(OSError, ValueError):  # no such file, or the quota is "max"
            quota, period = (int(word) for name in files for word in (cgroup / name).read_text().split())
            if quota > 0:
                return max(1, min(cores, math.floor(quota / period)))
    return cores


def usable_memory(cgroup: Path = CGROUP) -> int:
    """The host's bytes, or the container's limit if that is less."""
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            return min(host, int((cgroup / name).read_text()))
    return host


@cache
def processor() -> str:
    """What tells this processor from another. A cache volume may move between hosts."""
    features = ""
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        features = next(line for line in lines if line.startswith(("flags", "Features")))
    return f"{platform.machine()} {platform.libc_ver()} {features}"


def release_memory() -> None:
    """A graph is full of cycles."""
    gc.collect()
    for empty in list(CACHES.values()):
        empty()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps what is freed unless it is asked."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def raise_open_file_limit() -> None:
    """The usual 1,024 is fewer than the requests that may wait."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def bytes_in(text: str) -> int | None:
    """The reverse of `size`, which also takes GiB and its like. None for what is not a size."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if not match:
        return None
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
