"""What a process reports about itself: its health, its Prometheus metrics and its use of time."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

ACTOR_ACTIVITIES = ("inference", "environment", "table_full", "sending", "other")
RANK_ACTIVITIES = ("waiting", "update", "ranks", "other")
_MIN_WINDOW_SECONDS = 10.0
_MIN_WINDOW_UPDATES = 2
_MAX_SAMPLES = 300


class Reading(NamedTuple):
    """One Prometheus sample, whose help text is `meaning`.

    The sample is a counter if its name ends in `_total`, and a gauge otherwise.
    """

    name: str
    meaning: str
    value: float | None
    labels: Mapping[str, str] = {}


@dataclass
class Vitals:
    """The state behind a process's metrics endpoint and its liveness and readiness probes."""

    read: Callable[[], Iterable[Reading]] = tuple
    """Returns the current readings. Another thread calls this."""
    is_ready: bool = False
    alive_until: float = math.inf
    """The liveness probe fails after this time of `time.monotonic`."""
    _starts: dict[tuple[str, ...], float] = field(default_factory=dict)

    @property
    def is_alive(self) -> bool:
        return time.monotonic() < self.alive_until

    def mark_start(self, restored: Iterable[Reading]) -> None:
        """Records the values that the counters were restored to."""
        self._starts = {_series_key(r): r.value or 0 for r in restored if r.name.endswith("_total")}

    def since_start(self) -> Iterator[Reading]:
        """Yields the readings, with each counter less the value that `mark_start` recorded.

        Prometheus treats any fall in a counter as a reset to 0, so a count that was restored after
        a restart would otherwise show as a spike.
        """
        for reading in self.read():
            if (start := self._starts.get(_series_key(reading))) and reading.value is not None:
                reading = reading._replace(value=max(0, reading.value - start))
            yield reading


def _series_key(reading: Reading) -> tuple[str, ...]:
    return (reading.name, *reading.labels.values())


class _TimeSample(NamedTuple):
    seconds: dict[str, float]
    steps: int
    updates: int


class TimeSplit:
    """Adds up the seconds that a thread spends in each activity.

    Only that thread calls `begin` and counts `steps` and `updates`. Any thread may read.
    """

    def __init__(self, activities: Sequence[str]) -> None:
        self.activity = "other"
        self.steps = 0
        self.updates = 0
        self._seconds = dict.fromkeys(activities, 0.0)
        self._since = time.monotonic()
        self._lock = threading.Lock()
        self._window: deque[_TimeSample] = deque(maxlen=_MAX_SAMPLES)

    def begin(self, activity: str) -> None:
        """Ends the current activity, and starts timing `activity`."""
        with self._lock:
            now = time.monotonic()
            self._seconds[self.activity] += now - self._since
            self.activity = activity
            self._since = now

    def seconds(self) -> dict[str, float]:
        """Returns the total for each activity, including the one in progress."""
        with self._lock:
            running = self._seconds[self.activity] + time.monotonic() - self._since
            return self._seconds | {self.activity: running}

    def recent(self) -> dict[str, float]:
        """Returns each activity's recent share as `time/ACTIVITY`, and `steps_per_second`.

        Call this every few seconds, from one thread. The window covers several whole updates,
        because within one update the learner and the actors take turns to look idle.
        """
        window = self._window
        now = _TimeSample(self.seconds(), self.steps, self.updates)

        def age(sample: _TimeSample) -> float:
            return sum(now.seconds.values()) - sum(sample.seconds.values())

        if not self.steps:  # start-up is not typical of the run
            window.clear()
        window.append(now)
        while (
            len(window) > 2
            and age(window[1]) >= _MIN_WINDOW_SECONDS
            and now.updates - window[1].updates >= _MIN_WINDOW_UPDATES
        ):
            window.popleft()
        if len(window) > 1 and not window[0].steps:
            window.popleft()
        first = window[0]
        if not (span := age(first)):
            return {}
        shares = {f"time/{k}": (v - first.seconds[k]) / span for k, v in now.seconds.items()}
        return shares | {"steps_per_second": (now.steps - first.steps) / span}

    def readings(self, role: str) -> Iterator[Reading]:
        for activity, seconds in self.seconds().items():
            name = f"headrace_{role}_seconds_total"
            yield Reading(name, "Time of the main thread.", seconds, {"activity": activity})
