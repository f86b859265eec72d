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
        ways = (algorithm.plan.is_on_policy, algorithm.normalize_rewards)
        self._watches = {
            name: (LearningHealth(spec.spaces, *ways), StepWatch())
            for name, spec in state.job.spec.policies.items()
        }
        self._findings: dict[str, Findings] = {}
        """Of each policy's last update."""
        self._lock = threading.Lock()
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
        self._examine_update(metrics)
        kl = metrics.get("kl", 0)
        returns = counters.recent_returns if counters.episodes >= self._first_episodes else []
        # Among rivals, one's return falls as another learns.
        if len(self._watches) == 1 and not self._state.job.spec.self_play:
            fall = self._returns.examine(returns, counters.steps, kl, self.current)
            self.note({"collapse": fall})

    def _examine_update(self, metrics: Metrics) -> None:
        are_several = len(self._watches) > 1
        policy = self._state.policy if are_several else next(iter(self._watches))
        if are_several:
            metrics = {name.removesuffix(f"/{policy}"): value for name, value in metrics.items()}
        health, steps = self._watches[policy]
        found = health.examine(metrics) | {"no_step": steps.examine(metrics)}
        whose = f"For {policy}: " * are_several
        self._findings[policy] = {kind: whose + text for kind, text in found.items() if text}
        holding = {kind: text for own in self._findings.values() for kind, text in own.items()}
        self.note(dict.fromkeys(found) | holding)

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
