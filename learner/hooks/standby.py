"""Keeps a recent checkpoint on the host, and writes it if an update never ends.

NCCL only queues a collective. If a peer dies with one queued, the GPU never drains, and the next
read from it blocks the main thread for good, which then hears no signal either. To abort the
collective would let the steps queued behind it apply a partial sum.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable

from ...core.errors import HeadraceError
from ...core.stopping import POLL_SECONDS
from ...core.time_split import TimeSplit

Write = Callable[[], None]

_REFRESH_SECONDS = 5.0
_STUCK_SECONDS = 3.0
"""Leaves time to write before `headrace train` kills the rank."""
_STUCK_UPDATES = 4


class Standby:
    def __init__(self, capture: Callable[[], Write], clock: TimeSplit) -> None:
        """`capture` copies the state off the device, and returns what writes that copy."""
        self._capture = capture
        self._clock = clock
        self._held: Write | None = None
        self._captured_at = -math.inf
        self._worked = 0.0
        self._patience = _STUCK_SECONDS
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="standby", daemon=True).start()

    def note_update(self) -> None:
        """Call it when the GPU has no collective queued."""
        worked = self._seconds_worked()
        self._patience = max(_STUCK_SECONDS, _STUCK_UPDATES * (worked - self._worked))
        self._worked = worked
        if (now := time.monotonic()) - self._captured_at >= _REFRESH_SECONDS:
            self._captured_at = now
            self._held = self._capture()

    def write(self) -> None:
        with self._lock:
            held = self._held
            self._held = None
            if held:
                held()

    def _seconds_worked(self) -> float:
        seconds = self._clock.seconds()
        return seconds["update"] + seconds["ranks"]

    def _watch(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            if self._seconds_worked() - self._worked > self._patience:
                with contextlib.suppress(OSError, HeadraceError):  # a run that goes on meets it
                    self.write()

    def close(self) -> None:
        self._closed.set()
