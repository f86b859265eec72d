"""Off-policy data: trajectories are drawn many times, by the priorities that go back to them."""

import contextlib
from collections import deque

import numpy as np

from ...agents.episodes import EndedEpisode, unpack_episodes
from ...agents.plans import REPORTS, TABLE
from ...client import Batch, DeadlineError
from ...core.codec import Array
from ...core.limits import MAX_PRIORITY
from ...core.stopping import POLL_SECONDS, Stop
from ..state import RankState
from .batch import RankBatch
from .source import Source
from .validator import HostBatch

_REPORTS_AHEAD = 256


class BufferSource(Source):
    publish_every = 8  # its updates are small and many, and old weights do no harm

    def __init__(self, state: RankState) -> None:
        super().__init__(state)
        self._reports = self._client.batches(REPORTS, 1, prefetch=_REPORTS_AHEAD)
        self._unsent: deque[tuple[Array, Array]] = deque()
        self._steps = 0
        self._episodes: list[EndedEpisode] = []

    def fetch(self, closed: Stop) -> HostBatch:
        """Draws a batch, and takes in the actors' reports.

        Steps and episodes are counted from the actors' reports, so each counts once.
        """
        fetched = super().fetch(closed)
        self._read_reports()
        fetched.steps, fetched.episodes = self._steps, self._episodes
        self._steps, self._episodes = 0, []
        return fetched

    def _read_reports(self) -> None:
        with contextlib.suppress(DeadlineError):
            for _ in range(_REPORTS_AHEAD):
                report = {
                    name: column[0] for name, column in self._reports.next(timeout=0).data.items()
                }
                if report["run"][0] == self._spec.first_version:
                    self._steps += int(report["steps"][0])
                    stage = int(report["stage"][0])
                    figures = report["steps"][1:].astype(np.uint8)
                    self._episodes += unpack_episodes(stage, report["episode_return"], figures)

    def _next(self, seconds: float) -> Batch:
        while self._unsent:
            with contextlib.suppress(DeadlineError):  # the next draw of each will make up for it
                self._client.update_priorities(TABLE, *self._unsent.popleft(), timeout=POLL_SECONDS)
        try:
            return super()._next(seconds)
        except DeadlineError:
            self._read_reports()  # raises if their table is missing, which starves this one too
            raise

    def _validate(self, batch: Batch) -> HostBatch | None:
        fetched = self.validator.validate(batch)
        kept = self.validator.kept
        if not kept.all():  # they would come again and again
            self._unsent.append((batch.keys[~kept], np.zeros((~kept).sum())))
        if fetched:
            fetched.fixed["key"] = batch.keys[kept]
            fetched.fixed["frequency"] = (batch.table_sizes * batch.probabilities)[kept, None]
        return fetched

    def settle(self, batch: RankBatch | None) -> None:
        if batch and batch.keys is not None:
            priorities = batch.trajectories.priorities.cpu().double().numpy()
            if (known := np.isfinite(priorities)).any():
                self._unsent.append((batch.keys[known], priorities[known].clip(0, MAX_PRIORITY)))

    def close(self) -> None:
        with contextlib.closing(self._reports):
            super().close()
