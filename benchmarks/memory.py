"""What a server's processes hold, in bytes. Mapped files count as far as they have been read."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

MB = 1e6


@dataclass
class Memory:
    rss: int = 0
    peak_rss: int = 0
    pss: int = 0
    anonymous: int = 0
    files: Counter[str] = field(default_factory=Counter)
    """The most of each file that any one process has resident."""

    @property
    def alone(self) -> int:
        """PSS divides a file's pages among all the servers that map it. This is what it would be with no others."""
        return self.anonymous + self.files.total()


def memory_of(processes: list[psutil.Process]) -> Memory:
    total = Memory()
    for process in processes:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            for region in process.memory_maps():
                total.rss += region.rss
                total.pss += region.pss
                total.files |= {region.path: region.rss - region.anonymous}
            total.anonymous += _field(process, "smaps_rollup", "Pss_Anon:")
            total.peak_rss += _field(process, "status", "VmHWM:")
    return total


def _field(process: psutil.Process, file: str, name: str) -> int:
    lines = Path(f"/proc/{process.pid}/{file}").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(name))
