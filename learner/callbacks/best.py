"""Scores weights by the episodes that follow them, and saves the peak if the return falls from it.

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

_MOST_TRIALS = 64
_PAUSE_FOR_A_COPY = 200
"""Times as long as it took, so that copies cost half a percent at most."""
_CLEAR_FALL = 4
"""Standard errors. The best of many scores is lucky by over two."""


@dataclass
class _Trial:
    counters: Counters
    write: Write | None
    """Writes a copy of these weights. None if they have a checkpoint."""
    returns: list[float] = field(default_factory=list)


class BestWeights(Callback):
    def __init__(self, state: RankState, checkpoints: Checkpoints) -> None:
        self._state = state
        self._checkpoints = checkpoints
        self._trials: deque[_Trial] = deque(maxlen=_MOST_TRIALS)
        self._peak: _Trial | None = None
        self._next_copy = 0.0
        self._earlier_peak = best_first(state.job.folder, only_scored=True)[:1]
        """Of a resumed run."""
        self._pin()

    def after_update(self, metrics: Metrics) -> None:
        state = self._state
        counters = state.counters
        lag = metrics["policy_lag"] if state.job.algorithm.plan.is_on_policy else 0
        played_by = counters.updates - 1 - math.floor(lag)
        for trial in list(self._trials):
            stage = trial.counters.stage
            if played_by >= trial.counters.updates:
                trial.returns += [each.total for each in state.episodes if each.stage == stage]
            if stage != counters.stage or len(trial.returns) >= OWN_EPISODES:
                self._trials.remove(trial)
            if len(trial.returns) >= OWN_EPISODES:
                self._judge(trial)
        if self._checkpoints.is_current:
            self._trials.append(_Trial(copy.deepcopy(counters), None))
        elif time.monotonic() >= self._next_copy and not any(t.write for t in self._trials):
            started = time.monotonic()
            write = self._checkpoints.capture(is_kept_late=True)
            self._trials.append(_Trial(copy.deepcopy(counters), write))
            self._next_copy = started + _PAUSE_FOR_A_COPY * (time.monotonic() - started)
        self._pin()

    def _pin(self) -> None:
        """Keeps the peak, and one that awaits its score. More could fill the disk."""
        held = [trial for trial in self._trials if not trial.write][:1]
        held += [self._peak] if self._peak and not self._peak.write else []
        folder = self._state.job.folder
        paths = (path_for(folder, trial.counters.steps) for trial in held)
        self._checkpoints.pinned = frozenset((*paths, *self._earlier_peak))

    def finish(self) -> None:
        if len(latest := self._state.counters.recent_returns[-OWN_EPISODES:]) == OWN_EPISODES:
            self._save_peak_above(latest)

    def _judge(self, trial: _Trial) -> None:
        if not trial.write:
            self._record(trial)
        peak = self._peak
        is_first = not peak or peak.counters.stage != trial.counters.stage
        if is_first or (peak and statistics.fmean(trial.returns) >= statistics.fmean(peak.returns)):
            self._peak = trial
        else:
            self._save_peak_above(trial.returns)

    def _save_peak_above(self, returns: Sequence[float]) -> None:
        peak = self._peak
        if not (peak and peak.write and peak.counters.stage == self._state.counters.stage):
            return
        error = math.sqrt(sum(statistics.pvariance(r) / len(r) for r in (peak.returns, returns)))
        if statistics.fmean(peak.returns) - statistics.fmean(returns) > _CLEAR_FALL * error:
            self._record(peak)
            self._checkpoints.submit(peak.write)
            peak.write = None

    def _record(self, trial: _Trial) -> None:
        score = {"mean_return": statistics.fmean(trial.returns), "episodes": len(trial.returns)}
        append_score(self._state.job.folder / OWN_RETURNS, trial.counters, score)
