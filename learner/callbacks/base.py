"""Defines the interface of the learner's callbacks, and the small ones that steer training."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ...agents.fields import OPPONENT, POOL_SCORE
from ...core.errors import HeadraceError
from ...core.machine import HeapTrimmer
from ...core.stopping import Ending
from ..pool import Pool
from ..state import RankState

Metrics = dict[str, Any]
"""Metrics are numbers by name. A value is None where it is not known."""

log = logging.getLogger(__name__)


class Callback:
    """A callback handles one concern of the learner other than the update itself.

    Callbacks run in the order of their list. One that exists on every rank may use collectives.
    """

    def begin(self) -> None:
        """Runs once replay has answered, before the first update."""

    def after_update(self, metrics: Metrics) -> None:
        """Runs after each update. Later callbacks see what this one adds to `metrics`."""

    def finish(self) -> None:
        """Runs only if the run reaches its limit, its target or the end of its data."""

    def close(self, reason: Ending) -> None:
        """Runs however the run ended. By then the other ranks may be gone."""


def close_all(callbacks: Iterable[Callback], reason: Ending) -> None:
    """Closes every callback, even after one fails. Later ones get that failure as the reason."""
    failure = None
    for callback in callbacks:
        try:
            callback.close(Ending.failed(failure) if failure else reason)
        except Exception as error:
            failure = failure or error
    if failure:
        raise failure


class TrimHeap(Callback):
    def __init__(self) -> None:
        self._trimmer = HeapTrimmer()

    def after_update(self, metrics: Metrics) -> None:
        self._trimmer.after_work()


class GradientGuard(Callback):
    """The guard fails the run after too many updates in a row where an optimiser took no step.

    An update counts only if the steps were skipped for non-finite gradients.
    """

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
        count = self._lost_updates[policy] + 1 if lost else 0
        self._lost_updates[policy] = count
        if count >= self._state.job.learner.max_bad_updates:
            whose = f" for the optimiser {lost[0][1:]!r}" if lost[0] else ""
            whose += f" of the policy {policy}" if policy else ""
            raise HeadraceError(
                f"Every gradient of the last {count} updates was non-finite{whose}. "
                "Lower algorithm.learning_rate, or scale observations and rewards down."
            )


class Stages(Callback):
    """This callback moves the run to the next stage of its curriculum when that is due."""

    def __init__(self, state: RankState) -> None:
        self._state = state

    def after_update(self, metrics: Metrics) -> None:
        job = self._state.job
        counters = self._state.counters
        while job.curriculum.is_due(counters):
            counters.stage += 1
            counters.recent_returns = []
            if self._state.ranks.rank == 0:
                args = job.spec_at(counters.stage).env.args
                log.info("Stage %d from step %s: %s", counters.stage, f"{counters.steps:,}", args)


class SelfPlay(Callback):
    """This callback rates the policy by its games, and periodically adds it to the pool."""

    def __init__(self, state: RankState, pool: Pool, every_updates: int) -> None:
        self._state = state
        self._pool = pool
        self._period = every_updates
        if not pool.members:
            state.models.add_to_pool(state.counters.updates)

    def after_update(self, metrics: Metrics) -> None:
        games = (each.metrics for each in self._state.episodes if OPPONENT in each.metrics)
        self._pool.note([(int(game[OPPONENT]), game[POOL_SCORE]) for game in games])
        if (updates := self._state.counters.updates) % self._period == 0:
            self._state.models.add_to_pool(updates)
        metrics |= {"rating": self._pool.rating, "pool_size": len(self._pool.members)}
