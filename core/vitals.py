"""What a process shows of itself: its health, its Prometheus metrics and where its time goes."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

ACTOR_ACTIVITIES = ("inference", "environment", "table_full", "sending", "other")
RANK_ACTIVITIES = ("waiting", "update", "ranks", "other")
_SHORTEST_WINDOW_SECONDS = 10.0
_FEWEST_UPDATES = 2
_MOST_SAMPLES = 300


class Reading(NamedTuple):
    """One sample. It is a counter if its name ends in `_total`, and a gauge otherwise."""

    name: str
    meaning: str
    value: float | None
    labels: Mapping[str, str] = {}


@dataclass
class Vitals:
    read: Callable[[], Iterable[Reading]] = tuple
    """Is called from another thread."""
    is_ready: bool = False
    alive_until: float = math.inf
    _starts: dict[tuple[str, ...], float] = field(default_factory=dict)

    def since_start(self) -> Iterator[Reading]:
        """The readings, with each counter from where it stood at `mark_start`.

        Prometheus takes a fall for a reset to 0, so a restored count would show as a spike.
        """
        for reading in self.read():
            if (start := self._starts.get(_key(reading))) and reading.value is not None:
                reading = reading._replace(value=max(0, reading.value - start))
            yield reading

    def mark_start(self, restored: Iterable[Reading]) -> None:
        self._starts = {_key(r): r.value or 0 for r in restored if r.name.endswith("_total")}

    @property
    def is_alive(self) -> bool:
        return time.monotonic() < self.alive_until


def _key(reading: Reading) -> tuple[str, ...]:
    return (reading.name, *reading.labels.values())


class _Sample(NamedTuple):
    seconds: dict[str, float]
    steps: int
    updates: int


class TimeSplit:
    """Seconds by activity. One thread calls `begin`, and any may read."""

    def __init__(self, activities: Sequence[str]) -> None:
        self.activity = "other"
        self.steps = 0
        self.updates = 0
        self._seconds = dict.fromkeys(activities, 0.0)
        self._since = time.monotonic()
        self._lock = threading.Lock()
        self._window: deque[_Sample] = deque(maxlen=_MOST_SAMPLES)

    def begin(self, activity: str) -> None:
        with self._lock:
            now = time.monotonic()
            self._seconds[self.activity] += now - self._since
            self.activity = activity
            self._since = now

    def seconds(self) -> dict[str, float]:
        with self._lock:
            running = self._seconds[self.activity] + time.monotonic() - self._since
            return self._seconds | {self.activity: running}

    def lately(self) -> dict[str, float]:
        """Shares as `time/ACTIVITY`, and the pace. Call it every few seconds, from one thread.

        The window spans whole updates. Within one, learner and actors take turns to look idle.
        """
        window = self._window
        now = _Sample(self.seconds(), self.steps, self.updates)

        def age(sample: _Sample) -> float:
            return sum(now.seconds.values()) - sum(sample.seconds.values())

        if not self.steps:  # start-up says nothing of the run
            window.clear()
        window.append(now)
        while (
            len(window) > 2
            and age(window[1]) >= _SHORTEST_WINDOW_SECONDS
            and now.updates - window[1].updates >= _FEWEST_UPDATES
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
