"""How far a run has come. This module does not import torch."""

import time
from collections import deque
from dataclasses import dataclass, field

RECENT_EPISODES = 100


@dataclass
class Counters:
    steps: int = 0
    """Distinct environment steps trained on."""
    updates: int = 0
    episodes: int = 0
    recent_returns: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_EPISODES))

    @property
    def mean_return(self) -> float | None:
        return sum(self.recent_returns) / len(self.recent_returns) if self.recent_returns else None

    def has_reached(self, target: float | None) -> bool:
        mean, enough = self.mean_return, len(self.recent_returns) == RECENT_EPISODES
        return enough and target is not None and mean is not None and mean >= target


class Pace:
    """Steps a second from the end of the first update, which leaves start-up out."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._first: tuple[float, int] | None = None
        self.steps_per_second = 0.0

    def seconds(self) -> float:
        return time.monotonic() - self._started

    def note(self, steps: int) -> None:
        now = self.seconds()
        since, steps_then = self._first or (0.0, 0)
        self.steps_per_second = (steps - steps_then) / (now - since)
        self._first = self._first or (now, steps)


@dataclass(frozen=True)
class Progress:
    """What a display shows."""

    steps: int = 0
    mean_return: float | None = None
    steps_per_second: float = 0.0
    policy_lag: float = 0.0
    queue_fill: float = 0.0
    dropped: int = 0


@dataclass(frozen=True)
class Summary:
    reason: str
    steps: int
    updates: int
    episodes: int
    seconds: float
    steps_per_second: float
    mean_return: float | None
    checkpoint: str | None
    """Relative to the run folder."""
