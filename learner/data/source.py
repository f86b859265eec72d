"""What all kinds of table have in common, as a rank draws from them."""

from ...client import Batch, Batches
from ...core.retry import retry
from ...core.stopping import Stop
from ..state import RankState
from .batch import RankBatch
from .validator import HostBatch, Validator, join

REPORT_AFTER_SECONDS = 60.0


class Source:
    """Where a rank's batches come from.

    The prefetcher's thread calls `fetch` and `close`. All ranks call the rest, in step.
    """

    publish_every: int | None = 1
    """Updates between weights for the actors. None where they need no weights."""

    def __init__(
        self, state: RankState, max_steps: int | None = None, on_host: int = 0, policy: str = ""
    ) -> None:
        """`on_host` of the prefetched batches are received and decoded while another is copied."""
        self.on_device = state.prefetch - on_host
        self._on_host = on_host
        self._state = state
        self._client = state.client
        self._job = state.job
        self._spec = state.spec.policies[policy]
        self._table = state.spec.table_of(policy)
        self._ranks = state.ranks
        self._counters = state.counters
        self._size = self._job.trajectories // self._ranks.size
        self.validator = Validator(self._spec, self._job.learner.max_bad_updates * self._size)
        self.patience_seconds = self._job.learner.straggler_seconds
        """How long ranks that have data wait for one that has none."""
        self._batches = self._open(max_steps)

    def _open(self, max_steps: int | None) -> Batches:
        return self._client.batches(
            self._table,
            self._size,
            prefetch=self._on_host,
            max_steps=max_steps,
            over_all_shards=True,
        )

    def fetch(self, closed: Stop) -> HostBatch:
        """Reads until more than half a batch is valid.

        A whole update on the few trajectories that were not dropped would overfit them.
        """
        parts: list[HostBatch] = []
        while 2 * sum(map(len, parts)) <= self._size:
            batch = retry(self._next, closed, report_after=REPORT_AFTER_SECONDS)
            if kept := self._validate(batch):
                parts.append(kept)
        return join(parts)

    def _next(self, seconds: float) -> Batch:
        return self._batches.next(timeout=seconds)

    def _validate(self, batch: Batch) -> HostBatch | None:
        return self.validator.validate(batch)

    def close(self) -> None:
        self._batches.close()

    def is_dry(self) -> bool:
        """Whether nothing more is on its way to this rank."""
        return False

    def admit(self, batch: RankBatch | None) -> bool:
        """Before an update: whether any rank has something to train on."""
        return True

    def settle(self, batch: RankBatch | None) -> None:
        """After an update: sends back or notes what came of the batch."""

    def why_over(self) -> str:
        """Why the run is over, or empty while it goes on."""
        return self._job.limit_reached(self._counters) or self._state.agreed_end
