"""Lowers torch's thread count while that is faster, as it is when other programs take cores.

In a convolution's backward pass, the threads spin at barriers. If one thread has lost its core, all
the others wait for the scheduler at every barrier, and a pass in bf16 has thousands of barriers.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..core.machine import busy_seconds, core_capacity

_WINDOW_SECONDS = 1.5
_TRIAL_SECONDS = 0.25
_STARVED_CORE_SHARE = 0.8
"""Fewer threads are tried when each thread gets less than this share of a core."""
_MIN_SPEEDUP = 1.5
"""Fewer threads must be this much faster. A short trial is noisy, and spinning costs far more."""
_SUDDEN_SLOWDOWN = 2.5
"""A slowdown by this factor starts a trial even during a backoff."""
_BACKOFF_FOR_FEWER = 200
_BACKOFF_FOR_MORE = 20
"""A thread count that proved slower is not retried for this multiple of the time that it lost."""
_MIN_BACKOFF_SECONDS = 10.0


class Window(NamedTuple):
    """Measurements of a stretch of work that ran with one thread count."""

    steps: int
    seconds: float
    used_cores: float
    """The cores that this process used during the work."""
    idle_cores: float

    @property
    def cost(self) -> float:
        """The cost is in seconds for each step."""
        return self.seconds / self.steps


class ThreadChoice:
    """Decides the thread count from timings.

    The count is halved only if that wins a timed trial, and doubled as soon as cores are idle.
    """

    def __init__(self, max_threads: int) -> None:
        self.threads = max_threads
        self._max_threads = max_threads
        self._before_trial: tuple[int, Window] | None = None
        self._usual_cost = 0.0
        self._try_fewer_at = 0.0
        self._try_more_at = 0.0

    @property
    def window_seconds(self) -> float:
        return _TRIAL_SECONDS if self._before_trial else _WINDOW_SECONDS

    def note(self, window: Window, now: float) -> None:
        has_room = window.idle_cores >= self.threads / 2 and now >= self._try_more_at
        if self._before_trial:
            self._end_trial(window, *self._before_trial, now)
        elif self.threads < self._max_threads and has_room:
            self.threads = min(self._max_threads, 2 * self.threads)
        elif self.threads > 1 and window.used_cores < _STARVED_CORE_SHARE * self.threads:
            is_sudden = window.cost > _SUDDEN_SLOWDOWN * self._usual_cost
            if now >= self._try_fewer_at or is_sudden:
                self._before_trial = (self.threads, window)
                self.threads //= 2

    def _end_trial(self, trial: Window, threads: int, before: Window, now: float) -> None:
        self._before_trial = None
        self._usual_cost = min(trial.cost, before.cost)
        if _MIN_SPEEDUP * trial.cost < before.cost:
            lost = before.seconds - before.steps * trial.cost
            self._try_more_at = now + _BACKOFF_FOR_MORE * lost
        else:
            lost = trial.seconds - trial.steps * before.cost
            self._try_fewer_at = now + max(_MIN_BACKOFF_SECONDS, _BACKOFF_FOR_FEWER * lost)
            self.threads = threads


class ThreadTuner:
    """Times the forward and backward passes, and sets torch's thread count for them.

    If there are other ranks (`has_peers`), all work outside those passes keeps the full count,
    because its sums must round the same way on every rank.
    """

    def __init__(self, is_adaptive: bool, has_peers: bool) -> None:
        self._max_threads = torch.get_num_threads()
        self._is_adaptive = is_adaptive and self._max_threads > 1
        self._has_peers = has_peers
        self._choice = ThreadChoice(self._max_threads)
        self._is_warm = False
        self._start_window()

    @property
    def threads(self) -> int:
        return self._choice.threads

    @contextlib.contextmanager
    def working(self, steps: int) -> Iterator[None]:
        """Runs and times a block that trains on `steps` steps."""
        if not self._is_adaptive:
            yield
            return
        _set_threads(self.threads)
        started = time.monotonic()
        cpu_started = time.process_time()
        yield
        self._steps += steps
        self._seconds += time.monotonic() - started
        self._cpu_seconds += time.process_time() - cpu_started
        if self._has_peers:
            _set_threads(self._max_threads)
        if not self._is_warm:  # the first pass builds kernels, so its time is discarded
            self._is_warm = True
            self._start_window()
        elif self._seconds >= self._choice.window_seconds:
            self._end_window()

    def _start_window(self) -> None:
        self._steps = 0
        self._seconds = 0.0
        self._cpu_seconds = 0.0
        self._started = time.monotonic()
        self._busy = busy_seconds()

    def _end_window(self) -> None:
        now = time.monotonic()
        idle = core_capacity() - (busy_seconds() - self._busy) / (now - self._started)
        window = Window(self._steps, self._seconds, self._cpu_seconds / self._seconds, idle)
        self._choice.note(window, now)
        self._start_window()


def _set_threads(threads: int) -> None:
    if threads != torch.get_num_threads():  # setting it empties oneDNN's cache
        torch.set_num_threads(threads)
