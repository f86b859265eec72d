"""Computes with fewer threads while that is faster, as it is when other programs take cores.

The threads of a convolution's backward pass spin at barriers. If one of them has lost its core,
all wait for the scheduler at each barrier, and bf16 has thousands in a pass.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..core.machine import busy_seconds, core_capacity

_WINDOW_SECONDS = 1.5
_TRIAL_SECONDS = 0.25
_STARVED = 0.8
"""Threads that get less than this much of a core each may be too many."""
_CLEAR_GAIN = 1.5
"""A short trial is noisy, and threads that spin lose far more than this."""
_SUDDEN_SLOWDOWN = 2.5
_PATIENCE_FOR_FEWER = 200
_PATIENCE_FOR_MORE = 20
"""What proved slower is not tried again for this many times as long as it lost."""
_LEAST_PAUSE_SECONDS = 10.0


class Window(NamedTuple):
    """Work that was done with one number of threads."""

    steps: int
    seconds: float
    used_cores: float
    """By this process, during that work."""
    idle_cores: float

    @property
    def cost(self) -> float:
        return self.seconds / self.steps


class ThreadChoice:
    """Fewer threads must win a timed trial. More are taken back as soon as cores are idle."""

    def __init__(self, most: int) -> None:
        self.threads = most
        self._most = most
        self._before_trial: tuple[int, Window] | None = None
        self._usual_cost = 0.0
        self._fewer_from = 0.0
        self._more_from = 0.0

    @property
    def window_seconds(self) -> float:
        return _TRIAL_SECONDS if self._before_trial else _WINDOW_SECONDS

    def note(self, window: Window, now: float) -> None:
        has_room = window.idle_cores >= self.threads / 2 and now >= self._more_from
        if self._before_trial:
            self._end_trial(window, *self._before_trial, now)
        elif self.threads < self._most and has_room:
            self.threads = min(self._most, 2 * self.threads)
        elif self.threads > 1 and window.used_cores < _STARVED * self.threads:
            is_sudden = window.cost > _SUDDEN_SLOWDOWN * self._usual_cost
            if now >= self._fewer_from or is_sudden:
                self._before_trial = (self.threads, window)
                self.threads //= 2

    def _end_trial(self, trial: Window, threads: int, before: Window, now: float) -> None:
        self._before_trial = None
        self._usual_cost = min(trial.cost, before.cost)
        if _CLEAR_GAIN * trial.cost < before.cost:
            lost = before.seconds - before.steps * trial.cost
            self._more_from = now + _PATIENCE_FOR_MORE * lost
        else:
            lost = trial.seconds - trial.steps * before.cost
            self._fewer_from = now + max(_LEAST_PAUSE_SECONDS, _PATIENCE_FOR_FEWER * lost)
            self.threads = threads


class ThreadTuner:
    """Times the forward and backward passes, and sets torch's threads."""

    def __init__(self, is_adaptive: bool, has_peers: bool) -> None:
        """With peers, all other work keeps its threads: sums must round alike on every rank."""
        self._most = torch.get_num_threads()
        self._is_adaptive = is_adaptive and self._most > 1
        self._has_peers = has_peers
        self._choice = ThreadChoice(self._most)
        self._is_warm = False
        self._start_window()

    @property
    def threads(self) -> int:
        return self._choice.threads

    @contextlib.contextmanager
    def working(self, steps: int) -> Iterator[None]:
        if not self._is_adaptive:
            yield
            return
        _use(self.threads)
        started = time.monotonic()
        used = time.process_time()
        yield
        self._steps += steps
        self._seconds += time.monotonic() - started
        self._used += time.process_time() - used
        if self._has_peers:
            _use(self._most)
        if not self._is_warm:  # the first pass builds kernels
            self._is_warm = True
            self._start_window()
        elif self._seconds >= self._choice.window_seconds:
            self._end_window()

    def _start_window(self) -> None:
        self._steps = 0
        self._seconds = 0.0
        self._used = 0.0
        self._started = time.monotonic()
        self._busy = busy_seconds()

    def _end_window(self) -> None:
        now = time.monotonic()
        idle = core_capacity() - (busy_seconds() - self._busy) / (now - self._started)
        window = Window(self._steps, self._seconds, self._used / self._seconds, idle)
        self._choice.note(window, now)
        self._start_window()


def _use(threads: int) -> None:
    if threads != torch.get_num_threads():  # setting it empties oneDNN's cache
        torch.set_num_threads(threads)
