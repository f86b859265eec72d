"""What this process may use of the machine, and how it uses the allocator."""

import contextlib
import ctypes
import math
import os
import platform
import socket
import sys
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_MMAP_THRESHOLD = 32 << 20
_GROWTH_WORTH_TRIMMING = 64 << 20
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def usable_cores() -> int:
    """The cores that affinity and a cgroup quota, v2 or v1, leave us."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def usable_memory() -> int:
    """The bytes that the machine and our container's cgroup, v2 or v1, allow."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int((_CGROUP / name).read_text()))
    return int(min(limits))


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def process_name() -> str:
    return f"{socket.gethostname()[:100]}:{os.getpid()}"


def reuse_freed_memory(keep_bytes: int) -> None:
    """Makes glibc serve all threads from one heap, and keep up to `keep_bytes` of it when freed.

    By default, memory freed in one arena or size class is not reused by another, so RSS grows
    past a bounded queue; and large blocks go back to the kernel, to be faulted in again.
    """
    if _IS_GLIBC:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, keep_bytes)


class HeapTrimmer:
    """Aligned tensors leave holes that glibc reuses badly, so a kept heap creeps up for minutes.

    Pages that are given back must be faulted in again, so it trims only after real growth.
    """

    def __init__(self) -> None:
        self._needed: int | None = None

    def after_work(self) -> None:
        """Call after each round of the same work."""
        resident = resident_bytes()
        if self._needed is None:
            self._needed = resident
        elif resident > self._needed + _GROWTH_WORTH_TRIMMING and _IS_GLIBC:
            ctypes.CDLL(None).malloc_trim(0)
            self._needed = None
