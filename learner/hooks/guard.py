"""Ends a run whose gradients stay non-finite."""

import logging
from collections import Counter

from ...core.errors import HeadraceError
from ..state import RankState
from .hook import Hook, Metrics

log = logging.getLogger(__name__)


class GradientGuard(Hook):
    """Counts lost updates: those in which some optimiser had to skip all its steps."""

    def __init__(self, state: RankState) -> None:
        self._state = state
        self._lost_updates: Counter[str] = Counter()

    def after_update(self, metrics: Metrics) -> None:
        if metrics["skipped_steps"] and self._state.ranks.rank == 0:
            log.warning("Skipped a step with a non-finite gradient.")
        policy = self._state.policy
        optimizers = self._state.models.by_policy[policy].optimizations
        lost = [
            suffix
            for suffix in ("", *(f"/{name}" for name in optimizers))
            if metrics.get(f"skipped_steps{suffix}") and not metrics[f"optimizer_steps{suffix}"]
        ]
        self._lost_updates[policy] = count = self._lost_updates[policy] + 1 if lost else 0
        if count >= self._state.job.learner.max_bad_updates:
            whose = f" for the optimiser {lost[0][1:]!r}" if lost[0] else ""
            whose += f" of the policy {policy}" if policy else ""
            raise HeadraceError(
                f"Every gradient of the last {count} updates was non-finite{whose}. "
                "Lower algorithm.learning_rate, or scale observations and rewards down."
            )
