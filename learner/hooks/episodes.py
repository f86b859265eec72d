"""Adds the episodes' length, and the numbers in their last `info`, to the metrics."""

from ...agents.episodes import OPPONENT
from ...runs.episodes import LENGTH, EpisodeMeans
from ..state import RankState
from .hook import Hook, Metrics


class EpisodeFigures(Hook):
    def __init__(self, state: RankState) -> None:
        self._state = state
        self._stage = state.counters.stage
        self._recent = EpisodeMeans()
        self._means: Metrics = {}

    def after_update(self, metrics: Metrics) -> None:
        if self._stage != self._state.counters.stage:
            self._stage = self._state.counters.stage
            self._recent.clear()
            self._means = {}
        if ended := [each.figures for each in self._state.episodes if each.stage == self._stage]:
            self._recent.add({k: v for k, v in each.items() if k != OPPONENT} for each in ended)
            self._means = self._recent.means()
        metrics |= {LENGTH: None} | self._means
