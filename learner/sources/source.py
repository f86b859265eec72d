"""What all sources have in common."""

from typing import NamedTuple

from ...client import Batch, Client
from ...core.patience import patiently
from ...core.stopping import Stop
from ...policy.spec import TABLE, RunSpec
from ..config import Job
from ..progress import Counters
from ..ranks import Ranks
from ..screening import Rows, Screen
from ..share import Share

REPORT_AFTER_SECONDS = 60.0


class Setting(NamedTuple):
    client: Client
    job: Job
    spec: RunSpec
    ranks: Ranks
    counters: Counters


class Source:
    """The feed's thread calls `fetch` and `close`. All ranks' loops call the rest, in step."""

    def __init__(self, setting: Setting, max_steps: int | None = None) -> None:
        self._client, self._job, self._spec, self._ranks, self._counters = setting
        self._size = self._job.trajectories // self._ranks.size
        self.screen = Screen(self._spec, self._job.learner.max_bad_updates * self._size)
        self._batches = self._client.batches(TABLE, self._size, prefetch=0, max_steps=max_steps)

    def fetch(self, closed: Stop) -> Rows:
        """A whole update on the few trajectories that were not dropped would overfit them."""
        rows = None
        while rows is None or 2 * len(rows) <= self._size:
            batch = patiently(self._next, closed, report_after=REPORT_AFTER_SECONDS)
            if kept := self._sift(batch):
                rows = rows + kept if rows else kept
        return rows

    def _next(self, seconds: float) -> Batch:
        return self._batches.next(timeout=seconds)

    def _sift(self, batch: Batch) -> Rows | None:
        return self.screen.sift(batch)

    def close(self) -> None:
        self._batches.close()

    def is_dry(self) -> bool:
        """Whether nothing more is on its way to this rank."""
        return False

    def admit(self, share: Share | None) -> bool:
        """Before an update: whether any rank has something to train on."""
        return True

    def settle(self, share: Share | None) -> None:
        """After it."""

    def why_over(self) -> str:
        return ""
