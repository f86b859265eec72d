"""What all sources have in common."""

from typing import NamedTuple

from ...agents.spec import TABLE, RunSpec
from ...client import Batch, Client
from ...core.retry import retry
from ...core.stopping import Stop
from ...experiment.job import Job
from ...runs.progress import Counters
from ..distributed.ranks import Ranks
from .batch import RankBatch
from .validator import HostBatch, Validator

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
        self.validator = Validator(self._spec, self._job.learner.max_bad_updates * self._size)
        self._batches = self._client.batches(TABLE, self._size, prefetch=0, max_steps=max_steps)

    def fetch(self, closed: Stop) -> HostBatch:
        """A whole update on the few trajectories that were not dropped would overfit them."""
        rows = None
        while rows is None or 2 * len(rows) <= self._size:
            batch = retry(self._next, closed, report_after=REPORT_AFTER_SECONDS)
            if kept := self._validate(batch):
                rows = rows + kept if rows else kept
        return rows

    def _next(self, seconds: float) -> Batch:
        return self._batches.next(timeout=seconds)

    def _validate(self, batch: Batch) -> HostBatch | None:
        return self.validator.validate(batch)

    def close(self) -> None:
        self._batches.close()

    def is_dry(self) -> bool:
        """Whether nothing more is on its way to this rank."""
        return False

    def admit(self, share: RankBatch | None) -> bool:
        """Before an update: whether any rank has something to train on."""
        return True

    def settle(self, share: RankBatch | None) -> None:
        """After it."""

    def why_over(self) -> str:
        return ""
