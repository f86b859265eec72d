"""Ends a run whose gradients stay non-finite."""

import logging

from ...core.errors import HeadraceError
from ..state import RankState
from .hook import Hook, Metrics

log = logging.getLogger(__name__)


class GradientGuard(Hook):
    """Counts lost updates: those in which some optimiser had to skip all its steps."""

    def __init__(self, state: RankState) -> None:
        self._state = state
        self._lost_updates = 0

    def after_update(self, metrics: Metrics) -> None:
        if metrics["skipped_steps"] and self._state.ranks.rank == 0:
            log.warning("Skipped a step with a non-finite gradient.")
        lost = [
            suffix
            for suffix in ("", *(f"/{name}" for name in self._state.model.optimizations))
            if metrics.get(f"skipped_steps{suffix}") and not metrics[f"optimizer_steps{suffix}"]
        ]
        self._lost_updates = self._lost_updates + 1 if lost else 0
        if self._lost_updates >= self._state.job.learner.max_bad_updates:
            whose = f" for the optimiser {lost[0][1:]!r}" if lost[0] else ""
            raise HeadraceError(
                f"Every gradient of the last {self._lost_updates} updates was non-finite{whose}. "
                "Lower algorithm.learning_rate, or scale observations and rewards down."
            )
