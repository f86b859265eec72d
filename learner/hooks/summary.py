"""Writes summary.json when the run ends, even if its last checkpoint could not be written."""

from ...runs.folder import read_summary, write_summary
from ...runs.progress import Summary
from ..state import RankState
from .checkpoints import Checkpoints
from .hook import Hook
from .monitor import Monitor


class SummaryWriter(Hook):
    def __init__(self, state: RankState, monitor: Monitor, checkpoints: Checkpoints) -> None:
        self.summary: Summary | None = None
        self._state = state
        self._monitor = monitor
        self._checkpoints = checkpoints

    def close(self, reason: str) -> None:
        counters = self._state.counters
        folder = self._state.job.folder
        newest = self._checkpoints.newest
        pace = self._state.pace.steps_per_second
        limit, diagnosis = self._monitor.usual_limit()
        if counters.updates == self._state.first_update and (earlier := read_summary(folder)):
            # A finished run that is started again has nothing newer to say.
            pace = earlier.steps_per_second
            limit = earlier.limit
            diagnosis = earlier.diagnosis
        self.summary = Summary(
            reason=reason,
            steps=counters.steps,
            updates=counters.updates,
            episodes=counters.episodes,
            stage=counters.stage,
            seconds=self._state.pace.seconds(),
            steps_per_second=pace,
            mean_return=counters.mean_return,
            checkpoint=str(newest.relative_to(folder)) if newest else None,
            limit=limit,
            diagnosis=diagnosis,
            held_out_loss=counters.held_out_loss,
            rating=self._state.models.rating,
        )
        write_summary(folder, self.summary)
