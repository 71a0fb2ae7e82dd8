"""Measure the cores, memory and disk that a build can use."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from threadfix.source.switches import is_off

GIB = 1 << 30

# Most of PyTorch's files need under 1.5 GiB. FlashAttention's need several times that, and they are
# compiled side by side. conda-forge's recipe allows 8 GB a job for them.
_MEMORY_PER_JOB = 3 * GIB
_MEMORY_PER_JOB_WITH_FLASH_ATTENTION = 8 * GIB

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Machine:
    cores: int
    memory: int

    @classmethod
    def measure(cls) -> "Machine":
        """Take a container's limits into account: /proc shows it all of the host."""
        cores = len(os.sched_getaffinity(0))
        quota = _numbers(_CGROUP / "cpu.max")
        if len(quota) == 2:
            cores = min(cores, max(1, quota[0] // quota[1]))
        meminfo = Path("/proc/meminfo").read_text()
        available = 1024 * int(re.findall(r"MemAvailable:\s*(\d+)", meminfo)[0])
        limits = _numbers(_CGROUP / "memory.max")
        limits += _numbers(_CGROUP / "memory" / "memory.limit_in_bytes")
        return cls(cores, min([available, *limits]))

    def jobs(self, cuda: str | None) -> int:
        return max(1, min(self.cores, self.memory // memory_per_job(cuda)))


def memory_per_job(cuda: str | None) -> int:
    if cuda and not is_off("USE_FLASH_ATTENTION"):
        return _MEMORY_PER_JOB_WITH_FLASH_ATTENTION
    return _MEMORY_PER_JOB


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []


def room_for(folder: Path, wanted: int) -> int:
    """The bytes that `folder` can grow to, counting what it holds only if `wanted` needs that."""
    free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
    if free >= wanted:
        return free
    return free + sum(path.lstat().st_size for path in folder.rglob("*"))
