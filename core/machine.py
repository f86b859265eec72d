"""Measures the cores and memory that this process may use and does use, and tunes its heap."""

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

RUNS_VARIABLE = "HEADRACE_RUNS_AT_ONCE"
"""A sweep tells each run in this environment variable how many share the machine."""

_BUSY_CPU_STATES = ("user", "nice", "system", "irq", "softirq", "steal")
_CPU_SAMPLES = 4
_SCAN_BACKOFF = 500
"""Listing our children reads every process's entry, so it may take only 1/500 of the time."""
_TRIM_GROWTH_BYTES = 64 << 20
_TRIM_SECONDS = 30.0


def process_name() -> str:
    return f"{socket.gethostname()[:100]}:{os.getpid()}"


def core_capacity() -> float:
    """Returns how many cores this process may use. A CPU quota can make that a fraction."""
    return _tightest_quota()[0]


def usable_cores() -> int:
    return math.ceil(core_capacity())


def _tightest_quota() -> tuple[float, Path | None]:
    """Returns the cores that affinity and quotas allow, and the cgroup with that quota, if any."""
    cores: float = len(system.allowed_cores())
    tightest = None
    for cgroup in system.cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
                if 0 < quota / period < cores:
                    cores, tightest = quota / period, cgroup
    return cores, tightest


def busy_seconds() -> float:
    """Returns the CPU seconds that all programs together have used of `core_capacity`.

    The count has an arbitrary start, so only differences mean anything.
    """
    if cgroup := _tightest_quota()[1]:  # only the cgroup's own programs use up its quota
        with contextlib.suppress(OSError, ValueError):
            stat = (cgroup / "cpu.stat").read_text()
            return int(stat.removeprefix("usage_usec").split()[0]) / 1e6
        for accounts in (cgroup, *system.cgroups("cpuacct")):
            with contextlib.suppress(OSError):
                return int((accounts / "cpuacct.usage").read_text()) / 1e9
    allowed = system.allowed_cores()
    cores = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in allowed]
    return math.fsum(getattr(times, state, 0.0) for times in cores for state in _BUSY_CPU_STATES)


class _CpuSample(NamedTuple):
    time: float
    own: float
    busy: float


class CpuLoad:
    """Measures the CPU use of this process and of its machine, for heartbeats."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._children: list[psutil.Process] = []
        self._next_scan = 0.0
        self._seconds: dict[psutil.Process, float] = {}
        self._own = 0.0
        self._samples: deque[_CpuSample] = deque(maxlen=_CPU_SAMPLES)
        # The boot time identifies a machine, whose containers all have different host names.
        self._machine = psutil.boot_time()

    def recent(self) -> dict[str, float]:
        """Returns the load in cores, averaged over the last few calls. The first call returns {}.

        `cpu/own` is this process with its children, such as environment workers. `cpu/busy` is all
        programs together, and `cpu/cores` is the capacity.
        """
        now = _CpuSample(time.monotonic(), self._own_seconds(), busy_seconds())
        self._samples.append(now)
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
            self._next_scan = started + _SCAN_BACKOFF * (time.monotonic() - started)
        before = self._seconds
        self._seconds = {}
        for process in (self._process, *self._children):
            with contextlib.suppress(psutil.Error):  # the process has ended
                self._seconds[process] = sum(process.cpu_times()[:2])
                self._own += self._seconds[process] - before.get(process, 0.0)
        return self._own


def usable_memory() -> int:
    """Returns the machine's memory in bytes, or the lowest cgroup limit if that is less."""
    limits = [psutil.virtual_memory().total]
    for cgroup in system.cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int((cgroup / name).read_text()))
    return int(min(limits))


def memory_for_a_run() -> int:
    """Returns this run's part of `usable_memory`, which a sweep divides among its runs."""
    runs = os.environ.get(RUNS_VARIABLE, "")
    return usable_memory() // max(1, int(runs) if runs.isdecimal() else 1)


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def reuse_freed_memory(keep_bytes: int) -> None:
    """Makes glibc serve all threads from one heap, and keep up to `keep_bytes` of it when freed.

    By default, memory freed in one arena or size class is not reused by another, so RSS grows even
    though the queue is bounded. Large blocks also go back to the kernel, and must then be
    faulted in again.
    """
    system.share_one_heap(keep_bytes)


class HeapTrimmer:
    """Returns freed memory to the kernel from time to time.

    Aligned tensors leave holes that glibc reuses badly, so a heap that is never trimmed grows for
    hours. Returned pages must be faulted in again, so trims are rare unless the heap has grown.
    """

    def __init__(self) -> None:
        self._baseline: int | None = None
        self._due = time.monotonic() + _TRIM_SECONDS

    def after_work(self) -> None:
        """Trims the heap if that is due. Call this after each round of the same work."""
        resident = resident_bytes()
        self._baseline = self._baseline or resident
        has_grown = resident > self._baseline + _TRIM_GROWTH_BYTES
        if has_grown or time.monotonic() >= self._due:
            system.trim_heap()
            self._baseline = None
            self._due = time.monotonic() + _TRIM_SECONDS


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pauses garbage collection during imports, then freezes what they made: none is garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
