"""Logs and stores the signs that a run is going wrong, and knows which of them hold now."""

import logging
import threading

from ...runs.folder import METRICS, append_warning, read_rows
from ...runs.progress import RECENT_EPISODES
from ..collapse import ReturnWatch, StepWatch
from ..health import Findings, LearningHealth
from ..state import RankState
from .hook import Hook, Metrics

log = logging.getLogger(__name__)


class Warnings(Hook):
    def __init__(self, state: RankState) -> None:
        self.current: dict[str, str] = {}
        """The warnings that hold now, by kind."""
        self._state = state
        algorithm = state.job.algorithm
        self._health = LearningHealth(
            state.job.spec.spaces, algorithm.plan.is_on_policy, algorithm.normalize_rewards
        )
        self._lock = threading.Lock()
        self._steps = StepWatch()
        self._stage = state.counters.stage
        self._returns = ReturnWatch()
        actor = state.job.spec.actor
        self._first_episodes = 2 * actor.count * actor.envs
        """The shortest episodes end first, so the mean of these says little."""
        for row in read_rows(state.job.folder / METRICS):  # a resumed run has a best already
            has_enough = row.get("episodes", 0) >= max(RECENT_EPISODES, self._first_episodes)
            if has_enough and "mean_return" in row and row.get("stage") == self._stage:
                self._returns.note(row["mean_return"], int(row["steps"]))

    def after_update(self, metrics: Metrics) -> None:
        counters = self._state.counters
        if counters.stage != self._stage:
            self._stage = counters.stage
            self._returns = ReturnWatch()
        self.note(self._health.examine(metrics) | {"no_step": self._steps.examine(metrics)})
        kl = metrics.get("kl", 0)
        returns = counters.recent_returns if counters.episodes >= self._first_episodes else []
        fall = self._returns.examine(returns, counters.steps, kl, self.current)
        self.note({"collapse": fall})

    def note(self, findings: Findings) -> None:
        """Logs the warnings that are new. Any thread may call it."""
        state = self._state
        with self._lock:
            for kind, message in findings.items():
                if message and kind not in self.current:
                    log.warning("Warning: %s", message, extra={"kind": kind})
                    when = (state.counters.steps, state.pace.seconds())
                    append_warning(state.job.folder, *when, kind, message)
            self.current = {kind: text for kind, text in (self.current | findings).items() if text}
