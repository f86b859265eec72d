"""How many cores this process uses, and how many all programs on its machine do."""

import contextlib
import time
from collections import deque
from typing import NamedTuple

import psutil

from .machine import busy_seconds, core_capacity

_SAMPLES = 4
_SCAN_PATIENCE = 500
"""Finding its children reads every process's entry, so it may take a 500th of the time."""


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
