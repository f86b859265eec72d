"""Rates the policy by its games against the pool, and adds its weights to the pool in time."""

from ...agents.episodes import OPPONENT, POOL_SCORE
from ..pool import Pool
from ..state import RankState
from .hook import Hook, Metrics


class SelfPlay(Hook):
    def __init__(self, state: RankState, pool: Pool, every_updates: int) -> None:
        self._state = state
        self._pool = pool
        self._period = every_updates
        if not pool.members:
            state.models.join_pool(state.counters.updates)

    def after_update(self, metrics: Metrics) -> None:
        games = (each.figures for each in self._state.episodes if OPPONENT in each.figures)
        self._pool.note([(int(game[OPPONENT]), game[POOL_SCORE]) for game in games])
        if (updates := self._state.counters.updates) % self._period == 0:
            self._state.models.join_pool(updates)
        metrics |= {"rating": self._pool.rating, "pool_size": len(self._pool.members)}
