"""On-policy data under `learner.fixed_lag`: the same rows in the same order, however they come."""

import math

from ...agents.plans import table_of_rank
from ...client import Batches
from ...core.errors import HeadraceError
from ...core.retry import retry
from ...core.stopping import Stop
from ..state import RankState
from .source import REPORT_AFTER_SECONDS, Source
from .validator import HostBatch, join

_MOST_AHEAD = 64


class LockstepSource(Source):
    def __init__(self, state: RankState) -> None:
        super().__init__(state)
        self.patience_seconds = math.inf
        first = self._ranks.rank * self._size
        self._rows = range(first, first + self._size)
        self._stage = -1
        self._number = 0
        """Of the last batch, within its stage."""

    def _open(self, max_steps: int | None) -> Batches:
        """One at a time, since what an earlier run left must not take a row's place."""
        ahead = min(self._size, _MOST_AHEAD)
        return self._client.batches(table_of_rank(self._ranks.rank), 1, prefetch=ahead)

    def fetch(self, closed: Stop) -> HostBatch:
        found: dict[int, HostBatch | None] = {}
        while len(found) < self._size:
            drawn = retry(self._next, closed, report_after=REPORT_AFTER_SECONDS)
            kept = self._validate(drawn)
            if drawn.data["run"].item() != self._spec.tag:
                continue
            if not found:
                stage = drawn.data["stage"].item()
                self._number = self._number + 1 if stage == self._stage else 0
                self._stage = stage
            number, row = drawn.data["place"][0, 0].tolist()
            if number != self._number or row in found or row not in self._rows:
                raise HeadraceError(
                    "An actor joined late or took another's place, so learner.fixed_lag cannot be "
                    "kept. Start exactly actor.count actors, and go on with --resume."
                )
            found[row] = kept
        if not (valid := [kept for row in self._rows if (kept := found[row])]):
            raise HeadraceError(
                "All of a rank's batch was non-finite, and learner.fixed_lag allows no other. Look "
                "for NaN or infinity in the environment's output."
            )
        return join(valid)
