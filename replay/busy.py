"""How busy the server is."""

import time

_MEMORY_SECONDS = 5.0


class BusyMeter:
    """The share of time in which the event loop was not idle, smoothed over a few seconds."""

    def __init__(self) -> None:
        self.share = 0.0
        self._time = time.monotonic()
        self._cpu = time.thread_time()

    def note_tick(self, asked_seconds: float) -> None:
        """Measures the time since the last tick.

        A late tick counts as work: under a CPU quota, a full loop uses little of a core.
        """
        now = time.monotonic()
        cpu = time.thread_time()
        passed = now - self._time
        latest = min(1.0, max(cpu - self._cpu, passed - asked_seconds) / passed)
        self.share += (latest - self.share) * min(1.0, passed / _MEMORY_SECONDS)
        self._time = now
        self._cpu = cpu
