"""Begins the curriculum's next stage when it is due."""

import logging

from ..state import RankState
from .hook import Hook, Metrics

log = logging.getLogger(__name__)


class Stages(Hook):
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
