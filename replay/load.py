"""How busy the server is, and whether its budget fits the machine."""

import time

from ..core.errors import ConfigError
from ..core.machine import usable_memory
from ..core.units import format_bytes
from .config import ReplayConfig

_MEMORY_SECONDS = 5.0
_BYTES_BESIDE_BUDGET, _BUDGET_FACTOR = 110_000_000, 1.1
"""The bound of docs/replay.md, with no connections and no weights."""


class Load:
    """The share of time in which the event loop was not idle, smoothed over a few seconds."""

    def __init__(self) -> None:
        self.busy_share = 0.0
        self._time, self._cpu = time.monotonic(), time.thread_time()

    def note_tick(self, asked_seconds: float) -> None:
        """A late tick counts as work: under a CPU quota, a full loop uses little of a core."""
        now, cpu = time.monotonic(), time.thread_time()
        passed = now - self._time
        share = min(1.0, max(cpu - self._cpu, passed - asked_seconds) / passed)
        self.busy_share += (share - self.busy_share) * min(1.0, passed / _MEMORY_SECONDS)
        self._time, self._cpu = now, cpu


def check_budget_fits(config: ReplayConfig) -> None:
    budget, limit = sum(table.max_bytes for table in config.all_tables.values()), usable_memory()
    if (needed := _BYTES_BESIDE_BUDGET + _BUDGET_FACTOR * budget) > limit:
        most = max(0, limit - _BYTES_BESIDE_BUDGET) / _BUDGET_FACTOR
        raise ConfigError(
            f"A replay budget of {format_bytes(budget)} needs {format_bytes(needed)} of memory, "
            f"and this container or machine has {format_bytes(limit)}. Raise that limit, or set "
            f"replay.max_bytes below {format_bytes(most)}."
        )
