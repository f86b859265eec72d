"""What this process may use of the machine, and how it uses the allocator."""

import contextlib
import gc
import math
import os
import socket
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from . import system

_GROWTH_WORTH_TRIMMING = 64 << 20
_TRIM_SECONDS = 30.0
_BUSY_KINDS = ("user", "nice", "system", "irq", "softirq", "steal")


_SAMPLES = 4
_SCAN_PATIENCE = 500
"""Finding its children reads every process's entry, so it may take a 500th of the time."""


def _tightest_quota() -> tuple[float, Path | None]:
    """Returns the cores that affinity and CPU quotas leave us, and the cgroup that limits them."""
    cores: float = len(system.allowed_cores())
    tightest = None
    for cgroup in system.cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
                if 0 < quota / period < cores:
                    cores, tightest = quota / period, cgroup
    return cores, tightest


def core_capacity() -> float:
    return _tightest_quota()[0]


def usable_cores() -> int:
    return math.ceil(core_capacity())


def busy_seconds() -> float:
    """How much of `core_capacity` all programs together have used, from some fixed start."""
    if cgroup := _tightest_quota()[1]:  # only its own programs use up its quota
        with contextlib.suppress(OSError, ValueError):
            return (
                int((cgroup / "cpu.stat").read_text().removeprefix("usage_usec").split()[0]) / 1e6
            )
        for accounts in (cgroup, *system.cgroups("cpuacct")):
            with contextlib.suppress(OSError):
                return int((accounts / "cpuacct.usage").read_text()) / 1e9
    allowed = system.allowed_cores()
    cores = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in allowed]
    return math.fsum(getattr(times, kind, 0.0) for times in cores for kind in _BUSY_KINDS)


def usable_memory() -> int:
    """Returns the bytes that the machine and each of this process's cgroups allow."""
    limits = [psutil.virtual_memory().total]
    for cgroup in system.cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int((cgroup / name).read_text()))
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
    system.share_one_heap(keep_bytes)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keeps the garbage collector away from modules, which are never garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class HeapTrimmer:
    """Gives freed memory back to the system.

    Aligned tensors leave holes that glibc reuses badly, so a kept heap creeps up for hours.

    Pages that are given back must be faulted in again, so it trims seldom, or after real growth.
    """

    def __init__(self) -> None:
        self._needed: int | None = None
        self._due = time.monotonic() + _TRIM_SECONDS

    def after_work(self) -> None:
        """Call after each round of the same work."""
        resident = resident_bytes()
        self._needed = self._needed or resident
        has_grown = resident > self._needed + _GROWTH_WORTH_TRIMMING
        if has_grown or time.monotonic() >= self._due:
            system.trim_heap()
            self._needed = None
            self._due = time.monotonic() + _TRIM_SECONDS


class _CpuSample(NamedTuple):
    time: float
    own: float
    busy: float


class CpuLoad:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._children: list[psutil.Process] = []
        self._next_scan = 0.0
        self._seconds: dict[psutil.Process, float] = {}
        self._own = 0.0
        self._samples: deque[_CpuSample] = deque(maxlen=_SAMPLES)
        # Containers on one machine differ in their host names, but not in this.
        self._machine = psutil.boot_time()

    def lately(self) -> dict[str, float]:
        """In cores, over the last few calls. `cpu/own` includes environments' processes."""
        self._samples.append(
            now := _CpuSample(time.monotonic(), self._own_seconds(), busy_seconds())
        )
        first = self._samples[0]
        if first is now:
            return {}
        return {
            "machine": self._machine,
            "cpu/cores": core_capacity(),
            "cpu/own": (now.own - first.own) / (now.time - first.time),
            "cpu/busy": (now.busy - first.busy) / (now.time - first.time),
        }

    def _own_seconds(self) -> float:
        if (started := time.monotonic()) >= self._next_scan:
            self._children = self._process.children(recursive=True)
            self._next_scan = started + _SCAN_PATIENCE * (time.monotonic() - started)
        before = self._seconds
        self._seconds = {}
        for process in (self._process, *self._children):
            with contextlib.suppress(psutil.Error):  # it has ended
                self._seconds[process] = sum(process.cpu_times()[:2])
                self._own += self._seconds[process] - before.get(process, 0.0)
        return self._own
