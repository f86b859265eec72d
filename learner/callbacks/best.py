"""Scores weights by the episodes played after them, and saves the best if the return falls.

The mean return at a checkpoint was earned by older weights, so it can hide a collapse.
"""

import copy
import math
import statistics
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...runs.checkpoints import best_first, path_for
from ...runs.folder import OWN_EPISODES, OWN_RETURNS, append_score
from ...runs.progress import Counters
from ..state import RankState
from .base import Callback, Metrics
from .checkpoints import Checkpoints, Write

_MAX_CANDIDATES = 64
_COPY_PAUSE_FACTOR = 200
"""The next copy waits this many times as long as the last took, so copies cost 0.5% at most."""
_CLEAR_FALL = 4
"""A fall must exceed this many standard errors. The best of many scores is lucky by over two."""


@dataclass
class _Candidate:
    """A candidate is the weights of one update, with the returns that have followed them."""

    counters: Counters
    write: Write | None
    """This function writes a copy of the weights. It is None if they have a checkpoint."""
    returns: list[float] = field(default_factory=list)


class BestWeights(Callback):
    def __init__(self, state: RankState, checkpoints: Checkpoints) -> None:
        self._state = state
        self._checkpoints = checkpoints
        self._candidates: deque[_Candidate] = deque(maxlen=_MAX_CANDIDATES)
        self._peak: _Candidate | None = None
        self._next_copy = 0.0
        self._earlier_peak = best_first(state.job.folder, only_scored=True)[:1]
        """A resumed run keeps the checkpoint that scored best before it."""
        self._pin()

    def after_update(self, metrics: Metrics) -> None:
        state = self._state
        counters = state.counters
        lag = metrics["policy_lag"] if state.job.algorithm.plan.is_on_policy else 0
        acting_update = counters.updates - 1 - math.floor(lag)
        for candidate in list(self._candidates):
            stage = candidate.counters.stage
            if acting_update >= candidate.counters.updates:
                candidate.returns += [e.total for e in state.episodes if e.stage == stage]
            if stage != counters.stage or len(candidate.returns) >= OWN_EPISODES:
                self._candidates.remove(candidate)
            if len(candidate.returns) >= OWN_EPISODES:
                self._compare_with_peak(candidate)
        if self._checkpoints.is_current:
            self._candidates.append(_Candidate(copy.deepcopy(counters), None))
        elif time.monotonic() >= self._next_copy and not any(c.write for c in self._candidates):
            started = time.monotonic()
            write = self._checkpoints.capture(keep_if_overtaken=True)
            self._candidates.append(_Candidate(copy.deepcopy(counters), write))
            self._next_copy = started + _COPY_PAUSE_FACTOR * (time.monotonic() - started)
        self._pin()

    def _pin(self) -> None:
        """Protects the peak and one unscored checkpoint from pruning. More could fill the disk."""
        held = [candidate for candidate in self._candidates if not candidate.write][:1]
        if self._peak and not self._peak.write:
            held.append(self._peak)
        folder = self._state.job.folder
        paths = (path_for(folder, candidate.counters.steps) for candidate in held)
        self._checkpoints.pinned = frozenset((*paths, *self._earlier_peak))

    def finish(self) -> None:
        latest = self._state.counters.recent_returns[-OWN_EPISODES:]
        if len(latest) == OWN_EPISODES:
            self._save_peak_if_fallen(latest)

    def _compare_with_peak(self, candidate: _Candidate) -> None:
        if not candidate.write:
            self._record_score(candidate)
        peak = self._peak
        if (
            not peak
            or peak.counters.stage != candidate.counters.stage
            or statistics.fmean(candidate.returns) >= statistics.fmean(peak.returns)
        ):
            self._peak = candidate
        else:
            self._save_peak_if_fallen(candidate.returns)

    def _save_peak_if_fallen(self, returns: Sequence[float]) -> None:
        """Writes the peak as a checkpoint if `returns` are clearly below its own."""
        peak = self._peak
        if not (peak and peak.write and peak.counters.stage == self._state.counters.stage):
            return
        variance = sum(statistics.pvariance(r) / len(r) for r in (peak.returns, returns))
        fall = statistics.fmean(peak.returns) - statistics.fmean(returns)
        if fall > _CLEAR_FALL * math.sqrt(variance):
            self._record_score(peak)
            self._checkpoints.submit(peak.write)
            peak.write = None

    def _record_score(self, candidate: _Candidate) -> None:
        score = {
            "mean_return": statistics.fmean(candidate.returns),
            "episodes": len(candidate.returns),
        }
        append_score(self._state.job.folder / OWN_RETURNS, candidate.counters, score)
