"""The ranks' agreement on when an update starts, and which of them bring data to it."""

import logging
import math
import time
from collections.abc import Callable

from ...core.stopping import POLL_SECONDS
from ..data.batch import RankBatch
from .ranks import Ranks

log = logging.getLogger(__name__)


class StragglerBarrier:
    """Ranks with data wait a while for those without, but not again for one that stays starved.

    Slow actors fill one batch after another. That is no starvation, so the wait starts anew with
    each batch, and is at least twice as long as this rank's own took to come.
    """

    def __init__(self, ranks: Ranks, patience_seconds: float) -> None:
        self._ranks = ranks
        self._patience = patience_seconds
        self.starved: set[int] = set()
        self._last_start = time.monotonic()

    def wait(
        self, take: Callable[[float], RankBatch | None], is_dry: Callable[[], bool] = lambda: False
    ) -> tuple[RankBatch | None, list[int]]:
        """This rank's batch, and how many trajectories each rank has.

        A rank `is_dry` when no more data is on its way to it. Nobody waits for that one.
        """
        ranks = self._ranks
        batch = None
        patience = math.inf
        without = set(range(ranks.size))
        since = time.monotonic()
        while True:
            if batch is None and (batch := take(0 if ranks.rank in self.starved else POLL_SECONDS)):
                since = time.monotonic()
                patience = max(self._patience, 2 * (since - self._last_start))
            gives_up = time.monotonic() - since >= patience if batch else is_dry()
            votes = ranks.vote(2 * (len(batch.trajectories) if batch else 0) + gives_up)
            sizes = [vote // 2 for vote in votes]
            before = without
            without = {rank for rank, vote in enumerate(votes) if not vote}
            if without != before:
                since = time.monotonic()
            if any(sizes) and (without <= self.starved or all(vote % 2 for vote in votes if vote)):
                break
        if ranks.rank == 0 and without - self.starved:
            log.warning(
                "Going on without rank %s, which has no data. Check its link to replay, or if "
                "actors are slow, raise learner.straggler_seconds.",
                ", ".join(map(str, sorted(without))),
            )
        self.starved = without
        self._last_start = time.monotonic()
        return batch, sizes
